"""A bad sample or a dead worker gives an error at its batch, and later batches follow."""

import ctypes
import json
import os
import signal
import threading
import time
import traceback
import warnings

import numpy as np
import pytest

import forebay as fb
from loading import (
    MAIN_WAYS,
    WAYS,
    Gated,
    Made,
    WillNotUnpickle,
    fails_at_three,
    flat,
    is_running,
    is_wide,
    listed,
    load,
    wide,
    worker_pids,
)
from support import eventually


def failure_of_the_second_batch(loader, kind):
    """The loader has three batches."""
    with loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises(kind) as caught:
            next(batches)
        assert len(list(batches)) == 1
    return caught.value


def odd_third(usual, odd):
    return Made(6, lambda index: odd if index == 3 else usual)


def raising(error):
    def make(index):
        if index == 3:
            raise error
        return index

    return Made(6, make)


def printed(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize("way", WAYS)
def test_a_failing_sample_raises_its_type_with_its_index_and_traceback(way):
    error = failure_of_the_second_batch(load(Made(6, fails_at_three), 2, way), FileNotFoundError)
    assert "Loader: sample 3 failed" in str(error)
    assert "in fails_at_three" in printed(error)
    assert error.__cause__.filename == "three.jpg"


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_stop_iteration_from_a_sample_or_from_collate_does_not_end_the_epoch(way):
    error = failure_of_the_second_batch(load(raising(StopIteration("x")), 2, way), RuntimeError)
    assert "sample 3" in str(error)
    assert isinstance(error.__cause__, StopIteration)
    loader = load(Made(6), 2, way, collate=lambda samples: next(iter({2} - set(samples))))
    assert "collating samples 2, 3" in str(failure_of_the_second_batch(loader, RuntimeError))


class FixedTextError(LookupError):
    def __init__(self, _code):
        super().__init__("no such record")


class OwnTextError(LookupError):
    def __str__(self):
        return "no such record"


class TwoPartError(LookupError):
    def __init__(self, table, row):
        super().__init__(f"{table} lacks {row}")


@pytest.mark.parametrize("way", ["process", "inline"])
@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (KeyError("k"), KeyError),
        (IndexError(), IndexError),
        (TimeoutError("slow"), TimeoutError),
        (MemoryError(), MemoryError),
        (fb.Closed("a queue"), fb.Closed),
        (FixedTextError(7), FixedTextError),
        (OwnTextError(), OwnTextError),
        (ValueError(threading.Lock()), ValueError),
        (TwoPartError("a", 1), LookupError),
        (json.JSONDecodeError("bad", "{", 0), ValueError),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), UnicodeError),
    ],
    ids=lambda each: getattr(each, "__name__", type(each).__name__),
)
def test_an_error_keeps_its_type_or_the_nearest_that_a_message_can_make(way, error, kind):
    raised = failure_of_the_second_batch(load(raising(error), 2, way), kind)
    shown = "".join(traceback.format_exception_only(raised))
    if hasattr(raised, "add_note") or kind not in (FixedTextError, OwnTextError):  # from 3.11
        assert "Loader: sample 3 failed" in shown
        assert type(error).__name__ in shown


def test_workers_can_be_spawned_by_a_python_that_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with load(range(2), 2, "spawn") as loader:
        assert flat(loader) == [0, 1]


def test_an_error_whose_class_will_not_pickle_arrives_as_its_base():
    class LocalError(OSError):
        pass

    error = failure_of_the_second_batch(load(raising(LocalError("gone")), 2), OSError)
    assert "LocalError: gone" in str(error)


@pytest.mark.parametrize("way", MAIN_WAYS)
@pytest.mark.parametrize(
    ("usual", "odd", "kind", "parts"),
    [
        (np.ones((2, 3)), np.ones((3, 2)), RuntimeError, ["(2, 3)", "(3, 2)", "collate"]),
        (wide(0), wide(0)[1:], RuntimeError, ["(65536,)", "(65535,)", "pad="]),
        (1, np.ones(1), RuntimeError, ["(1,)", "()"]),
        (1, None, TypeError, ["None"]),
        (1, lambda: 0, TypeError, ["function"]),
        (1, 2**70, TypeError, ["int"]),
        ((1, 2), (1, 2, 3), RuntimeError, ["3 items", "not 2"]),
        ((1, 2), 1, TypeError, ["int", "tuple"]),
        ({"a": 1}, {"b": 1}, KeyError, ["x.a", "missing"]),
        ({"a": 1}, np.ones(2), TypeError, ["ndarray", "dict"]),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_unlike_sample_is_named_with_its_leaf(way, usual, odd, kind, parts):
    loader = load(odd_third({"y": 0, "x": usual}, {"y": 0, "x": odd}), 2, way)
    text = str(failure_of_the_second_batch(loader, kind)).split("\n")[0]
    assert [part for part in ['"x', "sample 3", *parts] if part not in text] == []


def test_a_sample_that_will_not_pickle_is_named_with_its_leaf():
    dataset = odd_third({"f": None}, {"f": threading.Lock()})
    error = failure_of_the_second_batch(load(dataset, 2, collate=list), TypeError)
    assert 'leaf "1.f" of sample 3' in str(error)
    assert "cannot pickle" in str(error)
    assert len(list(load(dataset, 2, "thread", collate=list))) == 3


def test_a_batch_that_will_not_unpickle_fails_alone():
    loader = load(odd_third(0, WillNotUnpickle(1)), 2, collate=list)
    assert "the index is gone" in str(failure_of_the_second_batch(loader, LookupError))


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_a_batch_that_memory_cannot_hold_fails_alone(way):
    vast = np.broadcast_to(np.uint8(0), 1 << 46)
    failure_of_the_second_batch(load([np.ones(1), vast, np.ones(1)], 1, way), MemoryError)


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_a_path_to_keep_that_matches_nothing_is_an_error(way):
    with pytest.raises(ValueError, match='keep_on_host names "b"'):
        list(load([{"a": 1}], 1, way, keep_on_host=["b"]))


@pytest.mark.parametrize("way", ["spawn", "forkserver"])
def test_a_dataset_that_cannot_reach_a_fresh_worker_says_why(way):
    with pytest.raises(Exception, match="need the dataset and every function pickled"):
        iter(load(Made(2, lambda index: index), 1, way))
    with pytest.raises(LookupError, match=r"(?s)could not start.*the index is gone"):
        list(load(WillNotUnpickle(2), 1, way))


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_skipping_shortens_the_batch_warns_and_counts(way):
    dataset = Made(100, lambda index: wide(index) if index % 4 in (1, 2) else 1 / 0)
    with load(dataset, 4, way, on_error="skip") as loader, pytest.warns(UserWarning) as caught:  # noqa: PT030
        batches = list(loader)
    caught = [each for each in caught if each.category is UserWarning]  # a fork may warn too
    assert all(is_wide(batch, [4 * i + 1, 4 * i + 2]) for i, batch in enumerate(batches))
    assert (len(batches), len(caught), loader.stats()["skipped"]) == (25, 20, 50)
    assert "skipped sample 0, which raised ZeroDivisionError" in str(caught[0].message)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_a_warning_that_is_an_error_loses_no_batch(way):
    with load(Made(4, fails_at_three), 4, way, on_error="skip") as loader:
        batches = iter(loader)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(UserWarning):
                next(batches)
            assert listed(batches) == [[0, 1, 2]]
        assert loader.stats()["skipped"] == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda each: each.name)
def test_a_killed_worker_is_reported_and_new_ones_go_on_from_the_same_batch(number):
    dataset, others = Gated(40, at=4), worker_pids()
    with load(dataset, 2) as loader:
        batches = iter(loader)
        seen = flat([next(batches), next(batches)])
        victim = min(worker_pids() - others)
        os.kill(victim, number)
        with pytest.raises(RuntimeError, match=rf"pid {victim}.*{number.value} \({number.name}\)"):
            next(batches)
        assert loader.state_dict()["offset"] == 4
        dataset.open()
        assert seen + flat(batches) == flat(loader) == list(range(40))


def crash():
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # not dumpable, so no core file
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGSEGV)


@pytest.mark.parametrize(
    ("die", "text"), [(crash, "SIGSEGV"), (lambda: os._exit(0), "status 0"), (exit, "status 0")]
)
def test_a_sample_that_ends_its_worker_is_reported_each_time(die, text):
    with load(Made(4, lambda _: die()), 2) as loader:
        batches = iter(loader)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=text):
                next(batches)


def test_a_death_is_noticed_while_the_workers_own_child_holds_its_socket(tmp_path):
    def make(_index):
        if os.fork() == 0:
            while not (tmp_path / "done").exists():
                time.sleep(0.01)
        os._exit(3)

    try:
        with pytest.raises(RuntimeError, match="status 3"):
            list(load(Made(1, make), 1, workers=1))
    finally:
        (tmp_path / "done").touch()


def test_a_worker_that_dies_between_epochs_costs_no_sample():
    others, seen, errors = worker_pids(), [], []
    with load(Made(80), 2, persistent=True) as loader:
        list(loader)
        victim = min(worker_pids() - others)
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: not is_running(victim))
        batches = iter(loader)
        while len(seen) < 80:
            try:
                seen += next(batches).tolist()
            except RuntimeError as error:
                errors.append(str(error))
    assert seen == list(range(80))
    assert ["SIGKILL" in text for text in errors] == [True]
