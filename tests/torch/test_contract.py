"""The drop-in does what torch's DataLoader does. Each test runs on both, which keeps it honest."""

import dataclasses
import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from loading import Gated, flat, listed
from twins import DataLoader, Made, Point, Stock, Stream, assert_same, noisy, outcomes, plain

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
both = pytest.mark.parametrize("kind", [Stock, DataLoader], ids=["torch", "forebay"])
either = pytest.mark.parametrize("workers", [0, 2])


class Watched:
    """A sampler that writes down what is asked of it, and by which thread."""

    def __init__(self, length):
        self.length, self.log = length, []

    def __len__(self):
        return self.length

    def __iter__(self):
        self.log.append(("iter", torch.get_rng_state().sum().item(), threading.get_ident()))
        return map(self._give, range(self.length))

    def _give(self, index):
        self.log.append(("next", index, threading.get_ident()))
        return [index]

    def count(self, event):
        return sum(entry[0] == event for entry in self.log)


@pytest.mark.parametrize("dataset", [range(9), data.TensorDataset(torch.arange(9))], ids=type)
@pytest.mark.parametrize(("workers", "factor"), [(0, None), (2, None), (1, 3)])
def test_the_sampler_is_asked_at_the_same_moments_on_the_callers_thread(dataset, workers, factor):
    logs = []
    for kind in (Stock, DataLoader):
        torch.manual_seed(0)
        sampler = Watched(9)
        iterator = iter(
            kind(dataset, batch_sampler=sampler, num_workers=workers, prefetch_factor=factor)
        )
        assert sampler.count("iter") == (2 if workers else 1)
        assert sampler.count("next") == workers * (factor or 2)
        sampler.log += [("delivered", len(sampler.log)) for _ in iterator]
        logs.append(sampler.log)
    assert logs[0] == logs[1]


@either
@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize(("length", "drop_last"), [(8, False), (9, False), (9, True)])
@pytest.mark.parametrize("most", [1, 2, 99])
def test_shuffling_draws_what_torch_draws_when_it_does(workers, seeded, length, drop_last, most):
    def arguments():
        generator = torch.Generator().manual_seed(3) if seeded else None
        dataset = data.TensorDataset(torch.arange(length))
        return {"dataset": dataset, "batch_size": 4, "shuffle": True, "drop_last": drop_last} | {
            "num_workers": workers,
            "generator": generator,
        }

    assert_same(arguments, (most, most))


def test_workers_are_seeded_then_initialised_then_start_the_dataset():
    class Ordered(data.IterableDataset):
        def __iter__(self):
            return iter([(self.at_init, noisy(0), torch.initial_seed(), torch.get_num_threads())])

    def init(worker):
        get_worker_info().dataset.at_init = noisy(worker)

    seen = assert_same(lambda: {"dataset": Ordered(), "num_workers": 2, "worker_init_fn": init})
    assert seen[1] != seen[3]


@both
def test_without_workers_the_dataset_runs_only_inside_next(kind):
    calls = []
    dataset = Made(6, lambda i: calls.append(threading.get_ident()) or random.random())
    random.seed(1)
    expected = random.Random(1)
    iterator = iter(kind(dataset, 2))
    assert calls == []
    assert next(iterator).tolist() == [expected.random(), expected.random()]
    time.sleep(0.05)
    assert calls == [threading.get_ident()] * 2


@both
def test_batches_go_to_the_workers_in_turn_from_each_epochs_start(kind):
    dataset = Made(10, lambda _: get_worker_info().id)
    loader = kind(dataset, 2, num_workers=3, persistent_workers=True)
    assert [listed(loader), listed(loader)] == [[[0, 0], [1, 1], [2, 2], [0, 0], [1, 1]]] * 2


@both
@pytest.mark.parametrize("persistent", [False, True])
def test_each_worker_has_its_own_dataset_for_as_long_as_it_lives(kind, persistent):
    class Counting(Made):
        base = calls = 0

        def __getitem__(self, _index):
            self.calls += 1
            return self.base + self.calls

    dataset = Counting(4, lambda: "which does not pickle")
    loader = kind(
        dataset, num_workers=2, persistent_workers=persistent, multiprocessing_context="fork"
    )
    assert flat(loader) == [1, 1, 2, 2]
    dataset.base = 10
    assert flat(loader) == ([3, 3, 4, 4] if persistent else [11, 11, 12, 12])
    assert dataset.calls == 0


@pytest.mark.parametrize(
    "context", ["spawn", multiprocessing.get_context("forkserver")], ids=["spawn", "forkserver"]
)
def test_workers_that_are_not_forked_give_the_same_batches(context):
    options = {"dataset": Made(4, noisy), "batch_size": 2, "shuffle": True, "num_workers": 1}
    torch.manual_seed(0)
    expected = outcomes(iter(Stock(**options, multiprocessing_context="fork")))
    torch.manual_seed(0)
    assert outcomes(iter(DataLoader(**options, multiprocessing_context=context))) == expected


@both
def test_worker_info_is_there_for_dataset_collation_and_init_alone(kind):
    def describe(*_given):
        info = get_worker_info()
        with pytest.raises((AttributeError, RuntimeError)):
            info.id = 9
        assert (info.dataset is dataset, info.seed) == (True, torch.initial_seed())
        return info.id, info.num_workers

    dataset = Made(2, describe)
    loader = kind(
        dataset, num_workers=2, worker_init_fn=describe, collate_fn=lambda b: [*b, describe()]
    )
    assert list(loader) == [[(0, 2)] * 2, [(1, 2)] * 2]
    assert get_worker_info() is None


@both
@either
def test_getitems_gets_the_indices_once_and_its_result_goes_to_collate_fn(kind, workers):
    class Bulk(data.Dataset):
        def __getitems__(self, indices):
            return {"asked": indices}

    batches = [["a", ("b", 1)], [None]]
    loader = kind(
        Bulk(), batch_sampler=batches, collate_fn=lambda whole: whole, num_workers=workers
    )
    assert list(loader) == [{"asked": each} for each in batches]

    dataset = Made(9, len)
    dataset.__getitems__ = None
    assert listed(kind(dataset, batch_sampler=[["ab", "c"]], num_workers=workers)) == [[2, 1]]


@both
@pytest.mark.parametrize("drop_last", [False, True])
def test_each_worker_batches_its_own_stream_and_leaves_when_it_ends(kind, drop_last):
    batches = listed(kind(Stream([5, 0, 2]), 2, drop_last=drop_last, num_workers=3))
    assert batches == [[0, 1], [200, 201], [2, 3], *([] if drop_last else [[4]])]


@both
def test_length_is_the_samplers_or_the_streams_whatever_the_workers(kind):
    class Sized(Stream):
        def __len__(self):
            return 5

    assert [len(kind(range(7), size)) for size in (None, 2)] == [7, 4]
    assert len(iter(kind(range(7), 2, drop_last=True))) == 3
    assert [len(kind(Sized([5]), 2, drop_last=drop, num_workers=2)) for drop in (False, True)] == [
        3,
        2,
    ]
    with pytest.raises(TypeError):
        len(kind(Stream([5])))
    loader = kind(Sized([6]), None)
    assert len(loader) == 5
    with pytest.warns(UserWarning, match="was reported to be 5"):
        assert list(loader) == list(range(6))


@both
@either
def test_without_batching_items_are_only_converted(kind, workers):
    item = (np.arange(2), 3, "a", {"p": Point(np.float32(1), None)}, np.array(["s"]))
    expected = [torch.arange(2), 3, "a", {"p": Point(torch.tensor(1.0), None)}, np.array(["s"])]
    assert outcomes(iter(kind([item], None, num_workers=workers))) == [plain(expected)]
    assert list(kind([(1, 2)], None, collate_fn=sum, num_workers=workers)) == [3]


@both
def test_out_of_order_a_stuck_worker_holds_up_only_its_own_share(kind):
    dataset = Gated(12, at=0)
    iterator = iter(kind(dataset, num_workers=2, in_order=False))
    early = [next(iterator).item() for _ in range(10)]
    dataset.open()
    assert early == [1, 3, *range(4, 12)]
    assert flat(iterator) == [0, 2]
    assert flat(kind(range(5), in_order=False)) == list(range(5))


@both
def test_a_persistent_iterator_is_reset_and_others_are_independent(kind):
    loader = kind(range(9), num_workers=2, persistent_workers=True)
    first = iter(loader)
    next(first)
    assert iter(loader) is first
    assert flat(first) == list(range(9))

    loader = kind(range(9), num_workers=1)
    first, second = iter(loader), iter(loader)
    assert [next(each).item() for each in (first, first, second, first)] == [0, 1, 0, 2]


def test_persistent_workers_are_seeded_and_initialised_once():
    def init(_worker):
        random.random()

    options = {"dataset": Made(9, noisy), "batch_size": 2, "shuffle": True, "worker_init_fn": init}
    assert_same(lambda: options | {"num_workers": 2, "persistent_workers": True}, (99, 1, 99))


@both
def test_a_timeout_ends_the_wait_and_needs_workers(kind):
    dataset = Gated(4, at=0)
    iterator = iter(kind(dataset, num_workers=1, timeout=0.2))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        next(iterator)
    dataset.open()
    with pytest.raises(AssertionError):
        iter(kind(dataset, timeout=1))


def test_a_dead_worker_is_an_error_that_names_the_signal():
    iterator = iter(
        DataLoader(Made(4, lambda _: os.kill(os.getpid(), signal.SIGKILL)), num_workers=1)
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"exited unexpectedly.*SIGKILL"):
            next(iterator)


@both
def test_only_some_attributes_can_change_and_they_apply_to_the_next_iterator(kind):
    loader = kind(range(2))
    for name in (
        "batch_size",
        "batch_sampler",
        "sampler",
        "drop_last",
        "dataset",
        "persistent_workers",
    ):
        with pytest.raises(ValueError, match="should not be set"):
            setattr(loader, name, None)
    earlier = iter(loader)
    loader.collate_fn, loader.num_workers, loader.prefetch_factor = lambda _: os.getpid(), 1, 1
    assert flat(earlier) == [0, 1]
    assert os.getpid() not in list(loader)


@both
@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"sampler": [0], "shuffle": True},
        *(
            {"batch_sampler": [[0]], name: value}
            for name, value in [
                ("shuffle", True),
                ("sampler", [0]),
                ("batch_size", 2),
                ("drop_last", True),
            ]
        ),
        {"batch_size": None, "drop_last": True},
        *(
            {"dataset": Stream([1]), name: value}
            for name, value in [("shuffle", True), ("sampler", [0]), ("batch_sampler", [[0]])]
        ),
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
    ],
    ids=lambda options: ",".join(options),
)
def test_arguments_that_conflict_are_refused(kind, options):
    with pytest.raises(ValueError, match=r"\w"):
        kind(**{"dataset": range(2), **options})


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


@both
@pytest.mark.parametrize(
    ("error", "arrives_as"),
    [
        (KeyError("k"), KeyError),
        (TimeoutError("t"), TimeoutError),
        (Exception("e"), Exception),
        (TwoPartError(1, 2), RuntimeError),
    ],
    ids=repr,
)
def test_an_error_arrives_in_its_place_and_only_its_batch_is_lost(kind, error, arrives_as):
    def sample_that_fails(index):
        if index == 3:
            raise error
        return index

    for workers in (2, 0):
        iterator = iter(kind(Made(6, sample_that_fails), 2, num_workers=workers))
        assert next(iterator).tolist() == [0, 1]
        with pytest.raises(
            Exception, match=r"(?s)worker process 1.*sample_that_fails" if workers else None
        ) as caught:
            next(iterator)
        assert type(caught.value) is arrives_as if workers else caught.value is error
        assert listed(iterator) == [[4, 5]]


@both
@either
def test_a_stream_that_raised_is_finished(kind, workers):
    loader = kind(Stream([9, 0], lambda i: 6 // (3 - i)), 2, num_workers=workers)
    assert outcomes(iter(loader)) == [plain(torch.tensor([2, 3])), ZeroDivisionError]


class Tagged(dict):
    tag = None


@both
@either
def test_default_collation_keeps_dtypes_and_containers(kind, workers):
    tagged = Tagged(k=1)
    tagged.tag = "kept"
    sample = (
        torch.ones(2),
        np.ones(2, "u1"),
        np.float16(1),
        1.0,
        1,
        True,
        "s",
        b"b",
        Point(1, [2]),
        tagged,
    )
    (batch,) = kind([sample] * 2, 2, num_workers=workers)
    assert plain(batch) == plain(default_collate([sample] * 2))
    assert [leaf.dtype for leaf in batch[2:6]] == [
        torch.float16,
        torch.float64,
        torch.int64,
        torch.bool,
    ]
    assert batch[-1].tag == "kept"


@dataclasses.dataclass
class Record:
    value: int


@both
@either
def test_what_cannot_be_collated_raises_as_in_torch(kind, workers):
    pairs = [
        ([{"a": 1}, {"b": 1}], KeyError),
        ([[1, 2], [1]], RuntimeError),
        *(
            ([odd] * 2, TypeError)
            for odd in (None, Record(1), object, np.array(["s"]), np.array([{}]))
        ),
        ([torch.eye(2).to_sparse()] * 2, RuntimeError),
        ([torch.nested.as_nested_tensor([torch.ones(1)], layout=torch.jagged)] * 2, RuntimeError),
    ]
    samples = [sample for pair, _ in pairs for sample in pair]
    assert outcomes(iter(kind(samples, 2, num_workers=workers))) == [error for _, error in pairs]


@both
@either
@pytest.mark.parametrize(
    ("key", "sample"), [(Record, Record(1)), (int, 1), (list, [1]), (torch.Tensor, np.ones(1))]
)
def test_collation_that_the_user_registers_applies(kind, workers, key, sample, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, key, lambda batch, **_: f"{len(batch)} of mine")
    assert list(kind([{"x": sample}] * 2, 2, num_workers=workers)) == [{"x": "2 of mine"}]


@both
def test_changes_to_samples_and_to_collation_apply_in_the_next_epoch(kind, monkeypatch):
    samples = [(np.ones(2, np.float32), 1)] * 2
    loader = kind(samples, 2)
    weight = torch.ones(2, requires_grad=True)
    for sample in [samples[0], (np.ones(3, np.int8), 0.5), (weight, 1), {"x": 1}, (np.ones(2), 1)]:
        samples[:] = [sample] * 2
        assert plain(list(loader)) == plain([default_collate(samples)])
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, **_: "mine")
    assert next(iter(loader))[1] == "mine"


def test_pinning_without_an_accelerator_only_warns():
    with pytest.warns(UserWarning, match="no accelerator"):
        batches = list(DataLoader(range(2), 2, pin_memory=True))
    assert not batches[0].is_pinned()


@both
def test_without_workers_gradients_flow_through_the_batch(kind):
    weights = torch.ones(4, 2, requires_grad=True)
    for dataset in (data.TensorDataset(weights), Made(4, lambda i: (weights[i],))):
        weights.grad = None
        next(iter(kind(dataset, 2)))[0].sum().backward()
        assert weights.grad.sum(1).tolist() == [2, 2, 0, 0]


@both
def test_a_datapipe_is_sharded_among_the_workers(kind):
    pipe = data.datapipes.iter.IterableWrapper(range(6)).sharding_filter()
    assert flat(kind(pipe, num_workers=2)) == list(range(6))
