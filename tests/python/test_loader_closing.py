"""Once `close()` has returned, the dataset is left alone."""

import threading
import time

import pytest

import forebay as fb
from loading import Gated, Made, is_running, load, loader_threads, worker_pids
from support import eventually


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr("forebay._loader.state.STOP_TIMEOUT_S", 20)


def test_a_thread_asks_for_no_further_sample_of_its_batch():
    dataset, others = Gated(100, at=1), loader_threads()
    loader = load(dataset, 100, "thread", workers=1, persistent=False)
    batches = iter(loader)
    eventually(dataset.is_stuck)
    del batches
    dataset.open()
    eventually(lambda: loader_threads() <= others)
    assert dataset.asked == 2


def test_each_of_many_threads_gets_all_the_time_to_finish_its_sample(patient):
    begun, finished = threading.Event(), threading.Event()

    def slow(index):
        begun.set()
        time.sleep(0.5)  # more than an equal share of the patience
        finished.set()
        return index

    with load(Made(1, slow), 1, "thread", workers=64, persistent=False) as loader:
        _batches = iter(loader)
        assert begun.wait(30)
    assert finished.is_set()


def test_it_waits_for_the_threads_of_an_earlier_epoch(patient):
    begun, finished = threading.Event(), threading.Event()

    def slow_once(index):
        if not begun.is_set():
            begun.set()
            time.sleep(0.2)
            finished.set()
        return index

    with load(Made(1, slow_once), 1, "thread", persistent=False) as loader:
        _first = iter(loader)
        assert begun.wait(30)
        assert len(list(loader)) == 1
    assert finished.is_set()


@pytest.mark.parametrize("closed", ["the loader, after a break", "a prefetch over it"])
def test_it_waits_for_worker_processes_that_are_in_a_sample(closed, monkeypatch):
    monkeypatch.setattr("forebay._loader.state._KILLING_S", 30)
    dataset, others = Gated(2, at=0), worker_pids()
    loader = load(dataset, 1, persistent=False)
    pipeline = fb.prefetch(loader) if "prefetch" in closed else loader
    batches = iter(pipeline)
    eventually(dataset.is_stuck)
    workers = worker_pids() - others
    if pipeline is loader:
        del batches
    pipeline.close()
    assert workers
    assert not any(map(is_running, workers))
