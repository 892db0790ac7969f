"""A drop-in that loads a state goes on as the one that saved it would have."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from loading import Counted, Gated, flat, listed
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
        assert loader.state_dict() == json.loads(state)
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


def test_a_sampler_that_cannot_be_replayed_gives_a_warning():
    hidden = random.Random(0)

    class Hiding(Own):
        def __iter__(self):
            return iter(hidden.sample(range(LENGTH), LENGTH))

    loader = DataLoader(range(LENGTH), 4, sampler=Hiding(None))
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="did not repeat"):
        assert len(list(loader)) == 2


def test_a_stream_has_no_position_and_says_so():
    loader = DataLoader(Stream([2]))
    next(iter(loader))
    with pytest.warns(UserWarning, match="from its beginning"):
        loader.load_state_dict(loader.state_dict())
    assert flat(loader) == [0, 1]


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    other = DataLoader(range(LENGTH), 2)
    next(iter(other))
    loader = DataLoader(range(LENGTH), 4)
    for state, problem in [
        (other.state_dict(), "6 batches"),
        (other.state_dict() | {"version": 2}, "version 2"),
        ({"epoch": 3}, "not a state"),
    ]:
        with pytest.raises(ValueError, match=problem):
            loader.load_state_dict(state)
    assert flat(loader) == list(range(LENGTH))


def test_a_state_of_version_1_still_resumes():
    stored = json.loads((FIXTURES / "state_v1.json").read_text())
    loader = DataLoader(range(LENGTH), 2, shuffle=True)
    loader.load_state_dict(stored["state"])
    assert [listed(loader), listed(loader)] == stored["epochs"]
