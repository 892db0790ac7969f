"""Ranks get different samples, stay in step, and count each sample once when evaluating."""

import itertools
import multiprocessing
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import forebay as fb
from loading import MAIN_WAYS, Made, flat, listed, load


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.endswith(("RANK", "WORLD_SIZE")) or name.startswith(("SLURM_", "OMPI_", "PMI_")):
            monkeypatch.delenv(name)


def ranks(length, size, world, **options):
    return [load(np.arange(length), size, shard=(r, world), **options) for r in range(world)]


LAUNCHERS = {
    "torchrun": {"RANK": "2", "WORLD_SIZE": "3"},
    "Lightning": {"LOCAL_RANK": "2", "NODE_RANK": "0", "WORLD_SIZE": "3"},
    "Open MPI": {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"},
    "MPICH": {"PMI_RANK": "2", "PMI_SIZE": "3"},
    "SLURM": {"SLURM_PROCID": "2", "SLURM_NTASKS": "3"},
    "a step": {"SLURM_PROCID": "2", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "3"},
    "torchrun in SLURM": {"RANK": "2", "WORLD_SIZE": "3", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"},
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_among_ranks_a_shuffled_loader_must_be_told_whether_to_shard(launcher, monkeypatch):
    made_earlier = load(np.arange(9), 3, shuffle=True)
    for name, value in LAUNCHERS[launcher].items():
        monkeypatch.setenv(name, value)
    for use in (lambda: load(np.arange(9), 3, shuffle=True), made_earlier.__iter__):
        with pytest.raises(ValueError, match=r'one of 3 ranks.*shard="auto".*shard=None'):
            use()
    assert sorted(flat(load(np.arange(9), 3, shuffle=True, shard=None))) == list(range(9))
    assert flat(load(np.arange(9), 3)) == list(range(9))
    assert flat(load(np.arange(9), 3, shard="auto")) == [2, 5, 8]


def test_a_slurm_batch_script_is_one_rank(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}.items():
        monkeypatch.setenv(name, value)
    assert load(np.arange(9), 3, shuffle=True, shard="auto").shard == (0, 1)


@given(st.integers(0, 60), st.integers(1, 6), st.integers(1, 7), st.booleans())
def test_unshuffled_shards_give_each_sample_once_in_as_many_batches(length, size, world, drop):
    loaders = ranks(length, size, world, drop_last=drop)
    if length % world and (size == 1 or length < world) and not drop:
        with pytest.raises(ValueError, match="equal_shards=True"):
            iter(loaders[0])
        return
    shares = list(map(listed, loaders))
    seen = sorted(index for share in shares for batch in share for index in batch)
    assert seen == list(range(length - length % (size * world) * drop))
    assert {len(share) for share in shares} == set(map(len, loaders)) == {len(shares[0])}
    assert all(0 < len(batch) <= size for share in shares for batch in share)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("way", MAIN_WAYS)
def test_one_ranks_look_at_a_batch_leaves_the_ranks_in_step(way, persistent):
    options = {"shuffle": True, "persistent": persistent}
    loaders = [load(Made(40), 4, way, shard=(rank, 2), **options) for rank in range(2)]
    for epoch in range(3):
        iter(loaders[0])
        looks = [next(iter(loaders[0])).tolist() for _ in range(epoch)]
        shares = list(map(flat, loaders))
        assert sorted(shares[0] + shares[1]) == list(range(40))
        assert (looks, loaders[0].epoch) == ([shares[0][:4]] * epoch, epoch)


def test_a_loop_made_of_looks_gets_new_batches_or_under_sharding_an_error():
    def looks(loader, count):
        return {tuple(next(iter(loader))) for _ in range(count)}

    assert len(looks(load(np.arange(999), 4, shuffle=True), 9)) == 9
    sharded = ranks(999, 4, 2, shuffle=True)[0]
    with pytest.raises(RuntimeError, match="Keep one iterator"):
        looks(sharded, 9)
    assert len({sharded.set_epoch(epoch) or looks(sharded, 1).pop() for epoch in range(9)}) == 9


@pytest.mark.parametrize("chooses", [False, True])
@pytest.mark.parametrize("shard", [None, (1, 2)])
def test_a_look_leaves_a_restored_position_in_place(shard, chooses):
    loader = load(np.arange(40), 4, shuffle=True, shard=shard)
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    state, rest, following = loader.state_dict(), flat(batches), flat(loader)
    loader.load_state_dict(state)
    next(iter(loader))
    if chooses:
        loader.set_epoch(1)
    assert (flat(loader), flat(loader)) == (rest, following)


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_the_sampler_moves_an_iterator_that_has_not_begun(way):
    reference, loader = (load(Made(20), 4, each, shuffle=True) for each in ("inline", way))
    orders = [flat(reference) for _ in range(5)]
    batches = iter(loader)
    loader.sampler.set_epoch(3)
    assert (flat(batches), flat(loader)) == (orders[3], orders[4])
    batches = iter(loader)
    first = next(batches)
    loader.sampler.set_epoch(1)
    assert flat(itertools.chain([first], batches)) != flat(loader) == orders[1]


def test_a_daemonic_process_makes_its_own_batches():
    def work():
        assert flat(fb.Loader(Made(6), 4, device="cpu")) == list(range(6))

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join()
    assert child.exitcode == 0
