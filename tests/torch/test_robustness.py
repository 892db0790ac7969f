"""The drop-in under Ctrl-C, errors and long use."""

import contextlib
import gc
import inspect
import itertools
import os
import signal
import stat
import sys
import threading
import warnings
import weakref

import pytest
import torch
from torch.utils.data import TensorDataset

import forebay as fb
from forebay.torch import DataLoader
from support import eventually, run_script
from twins import Made, Stream, outcomes

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

PACKAGE = os.path.dirname(fb.__file__)
PERSISTENT = {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1}


@contextlib.contextmanager
def ctrl_c_at(place):
    """At that one of the calls in Forebay where Python looks for a signal. Says if it came."""
    places, came = itertools.count(), []

    def watch(frame, event, _argument):
        code = frame.f_code
        is_generator = event == "call" and code.co_flags & inspect.CO_GENERATOR  # or its clean-up
        looks = event in ("call", "c_return") and not is_generator
        if looks and code.co_filename.startswith(PACKAGE) and next(places) == place:
            came.append(place)
            raise KeyboardInterrupt

    gc.disable()  # a finaliser would swallow it
    sys.setprofile(watch)
    try:
        yield came
    finally:
        sys.setprofile(None)
        gc.enable()


def each_interrupted_epoch(loader, at_interrupt=lambda seen: None):
    """What epochs give, with Ctrl-C at each place in turn. A ValueError is -1."""
    for place in itertools.count():
        iterator, seen = iter(loader), []
        with ctrl_c_at(place) as came:
            while True:
                try:
                    seen.append(int(next(iterator)[0]))
                except ValueError:
                    seen.append(-1)
                except KeyboardInterrupt:
                    at_interrupt(seen)
                except StopIteration:
                    break
        yield seen
        if not came:
            assert place > 50
            return


def fails_at_one(index):
    if index == 1:
        raise ValueError(index)
    return index


def pin_threads():
    return [thread for thread in threading.enumerate() if thread.name == "forebay-pin"]


@pytest.fixture
def pinned(monkeypatch):
    """Pinning without an accelerator. It gives the tensors that have been through it."""
    made = []

    def pin(tensor, _device=None):
        made.append(tensor.clone())
        return made[-1]

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    return made


@pytest.mark.usefixtures("pinned")
@pytest.mark.parametrize(
    "options",
    [{}, PERSISTENT, PERSISTENT | {"in_order": False}, PERSISTENT | {"pin_memory": True}],
    ids=["no workers", "workers", "out of order", "pinned"],
)
def test_ctrl_c_anywhere_loses_no_batch_and_no_error(options):
    with DataLoader(Made(4, fails_at_one), **options) as loader:
        for seen in each_interrupted_epoch(loader):
            if options.get("in_order", True):
                assert seen == [0, -1, 2, 3]
            assert sorted(seen) == [-1, 0, 2, 3]
        eventually(lambda: not pin_threads())


@pytest.mark.parametrize("workers", [0, 1])
def test_ctrl_c_anywhere_loses_no_gathered_batch(workers):
    loader = DataLoader(TensorDataset(torch.arange(4)), num_workers=workers)
    assert all(seen == [0, 1, 2, 3] for seen in each_interrupted_epoch(loader))


class Sized(Stream):
    def __len__(self):
        return sum(self.lengths)


@pytest.mark.parametrize("in_order", [True, False])
def test_ctrl_c_anywhere_loses_nothing_of_an_iterable_whose_length_is_known(in_order):
    with DataLoader(Sized([1, 3]), in_order=in_order, **PERSISTENT) as loader:
        assert len(loader) == 4
        assert all(sorted(seen) == [0, 100, 101, 102] for seen in each_interrupted_epoch(loader))


def test_a_state_saved_at_any_ctrl_c_holds_each_undelivered_batch_once():
    def check(seen):
        resumed = DataLoader(range(4))
        resumed.load_state_dict(loader.state_dict())
        if len(seen) < 4:
            assert sorted(seen + list(map(int, resumed))) == [0, 1, 2, 3]

    with DataLoader(range(4), in_order=False, **PERSISTENT) as loader:
        assert all(len(seen) == 4 for seen in each_interrupted_epoch(loader, check))


def test_an_epoch_whose_sampler_ctrl_c_has_ended_does_not_pass_for_complete():
    class Interrupted:
        def __iter__(self):
            yield 0
            raise KeyboardInterrupt

    iterator = iter(DataLoader(range(4), sampler=Interrupted()))
    next(iterator)
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    with pytest.raises(RuntimeError, match="inside the sampler"):
        next(iterator)


def test_closing_while_the_sampler_runs_does_not_pass_for_the_end():
    class Closing:
        def __iter__(self):
            yield 0
            loader.close()

    loader = DataLoader(range(4), sampler=Closing())
    assert outcomes(iter(loader), 2)[1:] == [fb.Closed]


class Exiting(int):
    def pin_memory(self):
        return sys.exit(3) if self == 1 else int(self)


@pytest.mark.usefixtures("pinned")
def test_a_pin_memory_that_exits_fails_only_its_batch():
    iterator = iter(DataLoader(Made(3, Exiting), None, num_workers=1, pin_memory=True))
    assert next(iterator) == 0
    with pytest.raises(SystemExit):
        next(iterator)
    assert list(iterator) == [2]


@pytest.mark.usefixtures("pinned")
def test_a_warning_that_is_an_error_on_the_pinning_thread_shifts_no_batch():
    dataset = Made(6, lambda index: {"a": index} | ({"b": 0} if index == 1 else {}))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "DataLoader: ")
        iterator = iter(DataLoader(dataset, 2, num_workers=1, pin_memory=True))
        with pytest.raises(UserWarning):
            next(iterator)
        assert [batch["a"].tolist() for batch in iterator] == [[2, 3], [4, 5]]


def test_a_batch_that_the_gather_leaves_to_torch_is_pinned_too(pinned):
    batches = [[torch.tensor(2), torch.tensor(0)]]
    dataset = TensorDataset(torch.arange(4))
    [[leaf]] = DataLoader(dataset, batch_sampler=batches, num_workers=1, pin_memory=True)
    assert leaf.tolist() == [2, 0]
    assert any(leaf is each for each in pinned)


def test_a_loader_between_epochs_holds_no_sockets():
    def sockets():
        with os.scandir("/proc/self/fd") as files, contextlib.suppress(FileNotFoundError):
            return sum(stat.S_ISSOCK(file.stat().st_mode) for file in files)
        return sockets()  # one was closed meanwhile

    before = sockets()
    loaders = [DataLoader(range(2), num_workers=2) for _ in range(4)]
    assert all(len(list(loader)) == 2 for loader in loaders)
    eventually(lambda: sockets() <= before, 10)


def test_workers_and_batches_are_freed_without_the_cycle_collector():
    gc.disable()
    try:
        iterator = iter(DataLoader(Made(9, fails_at_one), num_workers=1))
        workers = iterator._workers
        assert outcomes(iterator, 2)[1] is ValueError
        del iterator
        eventually(lambda: not workers[0].is_alive())

        named = DataLoader(Made(4, lambda index: (torch.tensor(index), "name")), 2)
        leaves = [weakref.ref(batch[0]) for batch in named]
        assert [leaf() for leaf in leaves] == [None, None]
    finally:
        gc.enable()


def test_scripts_that_end_persistent_workers_by_torchs_names_still_do():
    with DataLoader(range(4), **PERSISTENT) as loader:
        iterator = iter(loader)
        assert [worker.is_alive() for worker in iterator._workers] == [True, True]
        iterator._shutdown_workers()
        eventually(lambda: not any(worker.is_alive() for worker in iterator._workers))
        assert len(list(loader)) == 4


def test_a_workers_death_is_also_told_in_torchs_words():
    iterator = iter(DataLoader(Made(2, lambda _: signal.raise_signal(9)), num_workers=1))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"worker \(pid \d+\) is killed by signal: Killed"):
            next(iterator)


@pytest.mark.parametrize("own", [False, True])
def test_ctrl_c_during_the_shuffle_leaves_the_order_as_the_seed_has_it(own, monkeypatch):
    def start():
        generator = torch.manual_seed(5)
        return iter(DataLoader(range(50), 50, True, generator=generator if own else None))

    def interrupted_shuffle(*arguments, **options):
        monkeypatch.undo()
        torch.randperm(*arguments, **options)
        raise KeyboardInterrupt

    expected, iterator = next(start()).tolist(), start()
    monkeypatch.setattr(torch, "randperm", interrupted_shuffle)
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    assert next(iterator).tolist() == expected


def test_blocks_that_unfinished_generators_leave_at_exit_end_in_silence():
    run_script("""
        import ctypes, sys
        import numpy as np
        import forebay as fb
        from forebay.torch import DataLoader

        def inside(block):
            with block:
                yield

        def started(pipeline):
            next(iter(pipeline))
            return pipeline

        rows = [np.ones(3)] * 100
        pipelines = [fb.Loader(rows, 2, workers=1), DataLoader(rows, 2), fb.prefetch(rows)]
        blocks = [*map(started, pipelines), fb.FeatureTable(rows[0]), fb.Queue(4), fb.profile()]
        generators = list(map(inside, blocks))
        list(map(next, generators))
        for module in list(sys.modules.values()):  # so Python empties each, the script's last
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
    """)
