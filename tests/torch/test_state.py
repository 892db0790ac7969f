"""A drop-in that loads a state goes on as the one that saved it would have."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils import data

from loading import Counted, Gated, flat, listed
from ranks import on_two_ranks
from twins import DataLoader, Stream, seed_all

FIXTURES = Path(__file__).parent / "fixtures"
LENGTH = 12


class Own:
    """It holds its generator, and draws as it goes."""

    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return LENGTH

    def __iter__(self):
        return (int(self.generator.random() * LENGTH) for _ in range(LENGTH))


class Shuffling:
    """It draws from Python's global generator."""

    def __len__(self):
        return LENGTH

    def __iter__(self):
        return iter(random.sample(range(LENGTH), LENGTH))


class Counting(Shuffling):
    """Only its own state says which round it is in."""

    _round = 0

    def state_dict(self):
        return {"round": self._round}

    def load_state_dict(self, state):
        self._round = state["round"]

    def __iter__(self):
        self._round += 1
        return iter(random.Random(self._round).sample(range(LENGTH), LENGTH))


class Chosen(Counting):
    def set_epoch(self, epoch):
        self._round = 10 * epoch


class Placed(Shuffling):
    """Its state is a position, which applies to its next epoch, as with torchdata's."""

    epoch = _given = _start = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"given": self._given}

    def load_state_dict(self, state):
        self._start = state["given"]

    def __iter__(self):
        self._given, self._start = self._start, 0
        for index in random.Random(self.epoch).sample(range(LENGTH), LENGTH)[self._given :]:
            self._given += 1
            yield index


class Wrapping(Shuffling):
    def __init__(self, inner):
        self.sampler = inner

    def __iter__(self):
        return (LENGTH - 1 - index for index in self.sampler)


ORDERS = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True},
    "generator": lambda: {
        "shuffle": True,
        "generator": torch.Generator().manual_seed(random.getrandbits(9)),
    },
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * LENGTH, LENGTH)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(LENGTH), 1, 0)},
    "random.Random": lambda: {"sampler": Own(random.Random(random.random()))},
    "numpy": lambda: {"sampler": Own(np.random.default_rng(random.getrandbits(9)))},
    "global random": lambda: {"sampler": Shuffling()},
    "own state": lambda: {"sampler": Counting()},
    "own state and set_epoch": lambda: {"sampler": Chosen()},
    "own position": lambda: {"sampler": Placed()},
    "own state, wrapped": lambda: {"sampler": Wrapping(Counting())},
}
STAFF = {
    "inline": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def run(loader, epochs, states=None):
    """The batches, in one list. Notes the state before each, and after each epoch."""
    seen = []
    for epoch in epochs:
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        iterator = iter(loader)
        for left in reversed(range(len(loader) + 1)):
            if states is not None:
                states.append((epoch + (left == 0), len(seen), json.dumps(loader.state_dict())))
            seen += [batch[0].tolist() for batch in [next(iterator, None)] if batch]
        if states is not None:
            states.append((epoch + 1, len(seen), json.dumps(loader.state_dict())))
    return seen


@pytest.mark.parametrize("staff", STAFF)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("batch_size", [4, 5])
def test_resuming_anywhere_gives_the_rest_and_the_same_later_epochs(staff, order, batch_size):
    def make():
        native = batch_size == 4 or order not in ("shuffled", "generator")
        dataset = (
            data.TensorDataset(torch.arange(LENGTH)) if native else [(i,) for i in range(LENGTH)]
        )
        return DataLoader(dataset, batch_size, **ORDERS[order](), **STAFF[staff])

    seed_all(0)
    states = []
    unbroken = run(make(), range(4), states)
    for epoch, delivered, state in states[5:10]:
        seed_all(delivered + 1)
        loader = make()
        loader.load_state_dict(json.loads(state))
        assert json.dumps(loader.state_dict()) == state
        assert run(loader, range(epoch, 4)) == unbroken[delivered:], (epoch, delivered)


def test_a_resumed_epoch_can_be_saved_again_and_loads_nothing_that_it_skips():
    dataset = Counted(LENGTH)
    state, seen = None, []
    for _ in range(4):
        loader = DataLoader(dataset, 3, shuffle=True)
        if state:
            loader.load_state_dict(state)
        seen += next(iter(loader)).tolist()
        state = loader.state_dict()
    assert (sorted(seen), dataset.asked) == (list(range(LENGTH)), LENGTH)


def test_out_of_order_the_batches_that_were_passed_over_come_after_a_resume():
    dataset = Gated(LENGTH, at=0)
    loader = DataLoader(dataset, num_workers=2, in_order=False)
    iterator = iter(loader)
    early = [next(iterator).item() for _ in range(5)]
    state = loader.state_dict()
    dataset.open()
    resumed = DataLoader(range(LENGTH))
    resumed.load_state_dict(state)
    assert flat(resumed) == sorted(set(range(LENGTH)) - set(early))


def test_choosing_another_epoch_starts_it_afresh():
    def make():
        return DataLoader(range(LENGTH), 4, sampler=data.DistributedSampler(range(LENGTH), 1, 0))

    loader = make()
    loader.sampler.set_epoch(3)
    rest = listed(loader)[1:]
    next(iter(loader))
    resumed, moved_on = make(), make()
    for each in (resumed, moved_on):
        each.load_state_dict(loader.state_dict())
    moved_on.sampler.set_epoch(4)
    assert listed(resumed) == rest
    assert flat(moved_on) == list(moved_on.sampler)


def after(count, loader):
    """Its state after that many batches, and the rest of them."""
    iterator = iter(loader)
    for _ in range(count):
        next(iterator)
    return json.loads(json.dumps(loader.state_dict())), listed(iterator)


def test_a_batch_samplers_own_state_is_restored():
    class Batches(Counting):
        def __iter__(self):
            return ([index] for index in super().__iter__())

    old, new = (DataLoader(range(LENGTH), batch_sampler=Batches()) for _ in range(2))
    list(old)
    state, rest = after(5, old)
    new.load_state_dict(state)
    assert [listed(new), listed(new)] == [rest, listed(old)]


def test_a_samplers_own_state_may_hold_tensors_and_generators():
    class Holding(Counting):
        def state_dict(self):
            return {"round": torch.tensor(self._round), 0: np.random.default_rng(0)}

        def load_state_dict(self, state):
            self._round = state["round"].item()

    old, new = (DataLoader(range(LENGTH), None, sampler=Holding()) for _ in range(2))
    iterator = iter(old)
    next(iterator)
    new.load_state_dict(old.state_dict())
    assert [list(new), list(new)] == [list(iterator), list(old)]


def test_a_samplers_own_state_is_saved_before_any_epoch():
    old, new = (DataLoader(range(LENGTH), sampler=Chosen()) for _ in range(2))
    old.sampler.set_epoch(3)
    new.load_state_dict(old.state_dict())
    assert flat(new) == flat(old)


@pytest.mark.parametrize("alike", [0, 4], ids=["from the start", "after the first batch"])
def test_a_sampler_that_does_not_repeat_its_order_is_refused(alike):
    hidden = random.Random(0)

    class Hiding(Shuffling):
        def __iter__(self):
            return iter([*range(alike), *hidden.sample(range(alike, LENGTH), LENGTH - alike)])

    loader = DataLoader(range(LENGTH), 4, sampler=Hiding())
    loader.load_state_dict(after(2, loader)[0])
    for _ in range(2):
        with pytest.raises(ValueError, match="does not repeat"):
            iter(loader)


@pytest.mark.parametrize("shuffle", [False, True])
def test_another_shuffle_is_refused(shuffle):
    state, _ = after(1, DataLoader(range(LENGTH), 4, shuffle))
    with pytest.raises(ValueError, match=f"shuffle={shuffle}"):
        DataLoader(range(LENGTH), 4, not shuffle).load_state_dict(state)


class ShuffledStream(Stream):
    def __iter__(self):
        samples = list(super().__iter__())
        return (samples[place] for place in torch.randperm(len(samples)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("count", [0, 3, 5, None], ids=["none", "some", "all", "ended"])
def test_a_stream_resumes_with_the_rest_and_the_same_next_epoch(workers, count):
    def make():
        return DataLoader(ShuffledStream([2, 8] if workers else [10]), 2, num_workers=workers)

    seed_all(0)
    old, new = make(), make()
    state, rest = after(count or 0, old)
    state = old.state_dict() if count is None else state
    unbroken = [rest, listed(old)] if count in (0, 3) else [listed(old)]
    seed_all(1)
    new.load_state_dict(state)
    assert [listed(new) for _ in unbroken] == unbroken


def test_a_stream_that_cannot_be_read_again_to_the_same_place_is_refused():
    state, _ = after(3, DataLoader(Stream([8]), 2))
    with pytest.raises(ValueError, match="with 0 workers"):
        DataLoader(Stream([8]), 2, num_workers=2).load_state_dict(state)
    for dataset, problem in [(Stream([4]), "ended after 2"), (Stream([8], float), "another batch")]:
        loader = DataLoader(dataset, 2)
        loader.load_state_dict(state)
        with pytest.raises(ValueError, match=problem):
            iter(loader)


def test_a_stream_that_shares_a_generator_with_the_loop_is_refused():
    loader = DataLoader(Stream([8], lambda _: random.random()))
    iterator = iter(loader)
    for _ in range(3):
        random.random()
        next(iterator)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="shares a global random generator"):
        iter(loader)


def test_torchs_own_iterator_resumes_only_between_epochs():
    class Indexed(DataLoader):
        _index_sampler = ([0], [1])

    loader = Indexed(range(2))
    state, _ = after(1, loader)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="Save between epochs"):
        loader.load_state_dict(state)
    assert flat(loader) == [0, 1]


def through_a_checkpoint(folder, make, count):
    """What is left after that many batches: when resumed, and in the loader that saved."""
    old, new = make(), make()
    iterator = iter(old) if count else old
    for _ in range(count):
        next(iterator, None)
    dcp.save({"loader": old}, checkpoint_id=folder)
    rest = listed(iterator) or listed(old)
    dcp.load({"loader": new}, checkpoint_id=folder)
    return listed(new), rest


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("count", [0, 2, 4], ids=["fresh", "mid-epoch", "finished"])
@pytest.mark.parametrize("order", ["in order", "own state", "stream"])
def test_a_distributed_checkpoint_loads_into_a_fresh_loader(tmp_path, order, count):
    def make():
        if order == "stream":
            return DataLoader(Stream([LENGTH]), 4)
        return DataLoader(range(LENGTH), 4, **ORDERS[order]())

    resumed, unbroken = through_a_checkpoint(tmp_path, make, count)
    assert resumed == unbroken


def with_a_seed_for_each_rank(folder):
    rank = torch.distributed.get_rank()

    def make():
        generator = torch.Generator().manual_seed(rank)
        return DataLoader(range(LENGTH), 2, shuffle=True, generator=generator)

    return *through_a_checkpoint(folder / "checkpoint", make, 2 + rank), after(1, make())[0]


def test_each_rank_gets_its_own_state_from_a_distributed_checkpoint_and_refuses_anothers(tmp_path):
    ranks = on_two_ranks(with_a_seed_for_each_rank, tmp_path)
    for rank, (resumed, unbroken, _) in enumerate(ranks):
        assert (resumed, len(resumed)) == (unbroken, 4 - rank)
    with pytest.raises(ValueError, match="a state on each rank"):
        DataLoader(range(LENGTH), 2, shuffle=True).load_state_dict(ranks[1][2])


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    other = DataLoader(range(LENGTH), 2)
    next(iter(other))
    loader = DataLoader(range(LENGTH), 4)
    for state, problem in [
        (other.state_dict(), "6 batches"),
        (other.state_dict() | {"version": 3}, "version 3"),
        ({"epoch": 3}, "not a state"),
    ]:
        with pytest.raises(ValueError, match=problem):
            loader.load_state_dict(state)
    assert flat(loader) == list(range(LENGTH))


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_of_each_version_still_resumes(version):
    stored = json.loads((FIXTURES / f"state_v{version}.json").read_text())
    loader = DataLoader(range(LENGTH), 2, shuffle=True)
    loader.load_state_dict(stored["state"])
    assert [listed(loader), listed(loader)] == stored["epochs"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_streams_state_of_version_1_loads_and_says_that_it_has_no_position(tmp_path):
    dcp.save({"loader": {"version": 1, "resumable": False, "epoch": None}}, checkpoint_id=tmp_path)
    loader = DataLoader(Stream([2]))
    with pytest.warns(UserWarning, match="from its beginning"):
        dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert flat(loader) == [0, 1]
