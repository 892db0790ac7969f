"""`prefetch` over a Loader has the loader deliver, and behaves as over any other source."""

import os
import threading

import numpy as np
import pytest
import torch

import forebay as fb
from loading import (
    MAIN_WAYS,
    WIDE,
    Counted,
    Made,
    copied_bytes,
    fails_at_three,
    flat,
    is_running,
    is_wide,
    load,
    where,
    wide,
    worker_pids,
)
from support import eventually

ways = pytest.mark.parametrize("way", MAIN_WAYS)


@pytest.mark.parametrize("way", [*MAIN_WAYS, "native"])
def test_it_adds_no_copy(way):
    rows = np.stack([wide(index) for index in range(8)])
    dataset, way = (rows, "inline") if way == "native" else (list(rows), way)
    loader = load(dataset, 2, way, persistent=False)
    with fb.prefetch(loader, "cpu") as batches:
        assert is_wide(np.concatenate(list(batches)), range(8))
        assert copied_bytes(batches) + copied_bytes(loader) == 8 * WIDE * 4
        assert (batches.stats()["batches"], batches.stats()["bytes"]) == (4, 8 * WIDE * 4)


@ways
def test_length_epochs_and_state_are_the_loaders(way):
    reference, loader = (load(Made(20), 3, each, shuffle=True) for each in ("inline", way))
    reference.set_epoch(4)
    order, following = flat(reference), flat(reference)
    with fb.prefetch(loader, "cpu") as batches:
        batches.set_epoch(4)
        assert (len(batches), batches.dataset, batches.epoch) == (7, loader.dataset, 4)
        assert flat([next(batches), next(batches)]) == order[:6]
        state = batches.state_dict()
        assert (state["epoch"], state["offset"]) == (4, 6)
        next(batches)
        batches.load_state_dict(state)
        assert next(batches).tolist() == order[6:9]
        batches.load_state_dict(state)
        assert (flat(batches), flat(batches)) == (order[6:], following)


def test_a_loader_with_no_workers_gets_a_thread_unless_the_depth_is_zero():
    for depth, is_ours in [("auto", False), (2, False), (0, True)]:
        with fb.prefetch(load(Made(1, where), 1, "inline"), "cpu", depth=depth) as batches:
            assert (next(batches)[1][0] == threading.get_ident()) == is_ours
            assert batches.stats()["mode"] == ("inline" if is_ours else "ahead")


@pytest.mark.parametrize(("inner", "outer", "depth"), [(3, "auto", 3), (3, 5, 5), (0, 2, 2)])
def test_its_depth_takes_the_place_of_the_loaders(inner, outer, depth):
    dataset = Counted(30)
    with fb.prefetch(load(dataset, 1, depth=inner), "cpu", depth=outer) as batches:
        next(batches)
        eventually(lambda: dataset.asked == 1 + depth)
        assert batches.stats()["depth"] == depth


def test_a_new_prefetch_for_each_epoch_keeps_the_workers():
    with load(Made(4, lambda _: os.getpid()), 1, persistent=True) as loader:
        assert len({pid for _ in range(4) for pid in flat(fb.prefetch(loader, "cpu"))}) == 2


@ways
def test_closing_it_ends_the_workers_and_leaves_the_loader_usable(way):
    others, loader = worker_pids(), load(Made(20), 2, way)
    batches = fb.prefetch(loader, "cpu")
    iterator = iter(batches)
    workers = worker_pids() - others
    batches.close()
    eventually(lambda: not any(map(is_running, workers)))
    for use in (lambda: next(iterator), lambda: iter(batches)):
        with pytest.raises(fb.Closed):
            use()
    assert flat(loader) == list(range(20))
    loader.close()
    with pytest.raises(fb.Closed):
        iter(fb.prefetch(loader, "cpu"))


@ways
def test_errors_and_skips_come_through(way):
    with pytest.raises(FileNotFoundError, match="sample 3"):
        list(fb.prefetch(load(Made(6, fails_at_three), 2, way), "cpu"))
    batches = fb.prefetch(load(Made(6, fails_at_three), 2, way, on_error="skip"), "cpu")
    with pytest.warns(UserWarning, match="skipped sample 3"):
        assert flat(batches) == [0, 1, 2, 4, 5]
    assert batches.stats()["skipped"] == 1


@pytest.mark.parametrize("way", ["process", "inline"])
@pytest.mark.parametrize("sample", [np.ones(2), torch.ones(2)], ids=["numpy", "torch"])
def test_the_framework_is_what_two_separate_pipelines_would_give(way, sample):
    outers = [("auto", None), ("cpu", None), ("cpu", "torch"), ("cpu", "numpy")]
    for inner in (None, "numpy", "torch"):
        with load([sample], 1, way, framework=inner, workers=int(way == "process")) as loader:
            for device, outer in [*outers, (torch.device("cpu"), None)]:
                expected = next(fb.prefetch(list(loader), device, framework=outer))
                batches = fb.prefetch(loader, device, framework=outer)
                assert type(next(batches)) is type(expected), (inner, device, outer)
                assert batches.framework == type(expected).__module__


def test_a_subclass_that_changes_the_batches_is_not_bypassed():
    class Doubling(fb.Loader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    assert flat(fb.prefetch(Doubling(np.arange(4), 2, device="cpu"), "cpu")) == [0, 2, 4, 6]
