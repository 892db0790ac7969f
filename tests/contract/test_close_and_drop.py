"""Closing or dropping a pipeline ends every wait and worker, and spares what was delivered."""

import gc
import os
import threading
import time
import weakref

import pytest

import forebay as fb
from cases import CASES, NOT_FORKED, WORKERS, can_be_stuck, each_case, has_passes, has_processes
from loading import is_running
from support import assert_idle, eventually
from watching import fails_at_one


@each_case()
def test_a_pass_gives_each_sample_in_order_on_the_executor_that_the_case_names(case, added):
    with case.open(200) as pipeline:
        batches = case.start(pipeline)
        first = next(batches)
        assert len(added.children()) == WORKERS * has_processes(case)
        if case.executor != "inline":
            eventually(added.workers)
        if case.kind in ("Loader", "drop-in"):
            assert pipeline.native == (not case.runs_python)
        assert case.numbers([first, *batches]) == list(range(200))


@each_case(has_passes, also=NOT_FORKED)
def test_closing_ends_the_workers_and_every_use_but_stats(case, added):
    with case.open(99) as pipeline:
        batches = iter(pipeline)
        next(batches)
        workers = added.children()
    assert not any(map(is_running, workers))
    eventually(lambda: not added.workers())
    for use in (batches.__next__, pipeline.__iter__):
        with pytest.raises(fb.Closed, match=": the pipeline is closed"):
            use()
    pipeline.close()
    assert pipeline.stats()["batches"] == 1


@each_case(can_be_stuck)
def test_closing_wakes_a_consumer_that_waits_for_a_stuck_sample(case, gate, added):
    pipeline = case.open(9, gate)
    batches = iter(pipeline)
    next(batches)
    workers, closer = added.children(), gate.once_waited_for(pipeline.close)
    with pytest.raises(fb.Closed, match=": the pipeline is closed"):
        next(batches)
    if not workers:  # a thread cannot be killed
        gate.open()
    closer.join()
    assert not any(map(is_running, workers))
    with pytest.raises(fb.Closed):
        iter(pipeline)


@each_case(lambda case: case.runs_python and not has_processes(case))
def test_a_source_may_close_its_own_pipeline(case):
    pipeline = case.open(99, lambda index: index == 1 and pipeline.close())
    with pytest.raises(fb.Closed):
        list(pipeline)


@each_case(lambda case: case.runs_python)
def test_an_object_that_owns_its_closed_pipeline_and_its_source_is_collected(case):
    class Owner:
        def __init__(self):
            self.pipeline = case.open(99, self.hook)
            self.batches = iter(self.pipeline)

        def hook(self, index):
            pass

    owner = Owner()
    next(owner.batches)
    owner.pipeline.close()
    owner = weakref.ref(owner)
    eventually(lambda: gc.collect() >= 0 and owner() is None)


@each_case(lambda case: case.executor != "inline")
def test_two_pipelines_end_apart(case, added):
    first = case.open(30)
    next(held := iter(first))
    workers = added.workers()
    with case.open(30) as second:
        batches = iter(second)
        first.close()
        eventually(lambda: not workers & added.workers())
        assert case.numbers(batches) == list(range(30))
    del held


@each_case()
def test_an_iterator_outlives_its_pipeline_and_dropping_both_ends_the_workers(case, added):
    batches = case.start(case.open(99, is_wide=True))
    kept = [next(batches), next(batches)]
    del batches
    eventually(lambda: not added.all())
    with case.open(9, is_wide=True) as other:  # which takes whatever blocks are free
        assert case.numbers(case.start(other)) == list(range(9))
    assert case.numbers(kept) == [0, 1]


@each_case(lambda case: has_passes(case) and not case.is_persistent)
def test_workers_that_are_not_persistent_end_with_their_pass(case, added):
    pipeline = case.open(40)
    for _ in pipeline:
        break
    eventually(lambda: not added.workers())
    assert case.numbers(pipeline) == list(range(40))
    eventually(lambda: not added.workers())
    if case.kind == "drop-in":
        eventually(lambda: not added.all())


@each_case(lambda case: case.runs_python)
def test_an_error_that_was_raised_does_not_keep_the_workers(case, added):
    batches = iter(case.open(99, fails_at_one))
    next(batches)
    try:  # not pytest.raises, which keeps the traceback and so the iterator
        next(batches)
    except ValueError:
        del batches
    else:
        pytest.fail("the sample's error was lost")
    eventually(lambda: not added.all())


@each_case(lambda case: case.executor != "inline")
def test_workers_outlive_the_thread_that_started_them(case):
    with case.open(60) as pipeline:
        held = []
        thread = threading.Thread(target=lambda: held.append(iter(pipeline)))
        thread.start(), thread.join()
        eventually(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
        assert case.numbers(held[0]) == list(range(60))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@each_case(lambda case: case.executor == "threads")
def test_a_thread_that_cannot_even_report_an_error_leaves_nobody_waiting(case, monkeypatch, added):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(fb._native.BatchWriter, "put", refuse)
    with case.open(3) as pipeline, pytest.raises(fb.Closed):
        list(pipeline)
    eventually(lambda: not added.workers())


def test_nothing_spins_while_the_loop_is_busy():
    iterators = [case.start(case.open(99)) for case in CASES]
    list(map(next, iterators))
    eventually(lambda: is_quiet(0.1))
    assert_idle()


def test_nothing_spins_while_the_loop_waits(gate):
    cases = filter(can_be_stuck, CASES)
    waiters = [threading.Thread(target=list, args=[iter(case.open(3, gate))]) for case in cases]
    for waiter in waiters:
        waiter.start()
    eventually(lambda: is_quiet(0.1))
    assert_idle()
    gate.open()
    for waiter in waiters:
        waiter.join()


def is_quiet(seconds):
    before = time.process_time()
    time.sleep(seconds)
    return time.process_time() - before < seconds / 10
