"""Every wait ends, and nothing is left behind: close, Ctrl-C, fork and exit."""

import gc
import itertools
import threading
import time
import weakref

import numpy as np
import pytest

import forebay as fb
from support import (
    BIG,
    assert_idle,
    eventually,
    interrupted,
    reader_threads,
    run_script,
    take_under_interrupts,
)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    gc.collect()
    eventually(lambda: not reader_threads())


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def behind(gate):
    gate.wait()
    yield from map(np.array, range(3))


def test_ctrl_c_ends_a_wait_and_loses_nothing(gate):
    batches = iter(fb.prefetch(behind(gate), "cpu"))
    with interrupted():
        next(batches)
    gate.set()
    assert list(batches) == [0, 1, 2]


@pytest.mark.parametrize(
    ("depth", "owner", "name"),
    [
        (2, "forebay._transfer.batch.Note", "build"),
        (0, "forebay._transfer.batch.Note", "build"),
        (0, "forebay._transfer.packer", "flatten"),
    ],
)
def test_ctrl_c_inside_forebays_own_code_loses_nothing(depth, owner, name):
    def interrupt(*_):
        raise KeyboardInterrupt

    batches = iter(fb.prefetch(map(np.array, range(3)), "cpu", depth=depth))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"{owner}.{name}", interrupt)
        with pytest.raises(KeyboardInterrupt):
            next(batches)
    assert list(batches) == [0, 1, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: fb.prefetch(np.arange(3).reshape(3, 1), "cpu", depth=0),
        lambda: fb.Loader(range(3), 1, workers=0, device="cpu"),
    ],
    ids=["prefetch", "Loader"],
)
def test_a_signal_handlers_error_just_after_the_copy_loses_nothing(make, monkeypatch):
    def then_alarm(put):
        def replacement(*arguments):
            put(*arguments)
            monkeypatch.undo()
            raise TimeoutError("the alarm")

        return replacement

    for owner in (fb._native.Lane, fb._native.BatchWriter):
        monkeypatch.setattr(owner, "put", then_alarm(owner.put))
    batches = iter(make())
    with pytest.raises(TimeoutError, match="the alarm"):
        next(batches)
    assert [batch.item() for batch in batches] == [0, 1, 2]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("threaded_loader", [False, True], ids=["prefetch", "Loader"])
def test_a_thread_that_cannot_even_report_an_error_leaves_nobody_waiting(
    threaded_loader, monkeypatch
):
    def refuse(*_):
        raise MemoryError

    for name in ("Lane.put", "Lane.fail", "Producer.put"):
        monkeypatch.setattr(f"forebay._native.{name}", refuse)
    if threaded_loader:
        pipeline = fb.Loader(range(3), 1, workers=1, mode="thread", device="cpu")
    else:
        pipeline = fb.prefetch([np.ones(1)], "cpu")
    before = set(threading.enumerate())
    with pipeline, pytest.raises(fb.Closed):
        list(pipeline)
    eventually(lambda: set(threading.enumerate()) <= before)


def test_closing_wakes_a_waiting_consumer_though_the_source_is_stuck(gate):
    pipeline = fb.prefetch(behind(gate), "cpu")
    threading.Timer(0.1, pipeline.close).start()
    with pytest.raises(fb.Closed, match="prefetch: the pipeline is closed"):
        next(pipeline)
    with pytest.raises(fb.Closed):
        iter(pipeline)
    pipeline.close()


@pytest.mark.parametrize("depth", [0, 2])
def test_ctrl_c_at_any_moment_loses_nothing(depth):
    batches = fb.prefetch(list(map(np.array, range(20_000))), "cpu", depth=depth).__iter__()
    assert take_under_interrupts(batches.__next__, 20_000) == list(range(20_000))


def test_an_object_that_owns_its_closed_pipeline_is_collected():
    class Owner:
        def __init__(self):
            self.batches = fb.prefetch(self.source, "cpu")

        def source(self):
            yield from range(99)

    owner = Owner()
    next(owner.batches)
    owner.batches.close()
    owner = weakref.ref(owner)
    eventually(lambda: gc.collect() >= 0 and owner() is None)


def test_closing_wakes_a_new_pass_that_waits_for_a_stuck_source(gate):
    entered = threading.Event()
    pipeline = fb.prefetch(lambda: (entered.set() or gate.wait() for _ in "a"), "cpu", depth=2)
    first = iter(pipeline)
    entered.wait()
    threading.Timer(0.1, pipeline.close).start()
    with pytest.raises(fb.Closed):
        iter(pipeline)
    del first


@pytest.mark.parametrize("ending", ["close", "drop", "break"])
def test_ending_early_finalises_the_generator_and_frees_its_batches(ending):
    finalised, made = threading.Event(), []

    def source():
        try:
            while True:
                batch = np.ones(BIG)
                made.append(weakref.ref(batch))
                yield batch
        finally:
            finalised.set()

    gc.disable()
    try:
        pipeline = fb.prefetch(source, "cpu", borrow=True)
        if ending == "break":
            for _ in pipeline:
                break
            del _
        else:
            next(pipeline)
            if ending == "close":
                pipeline.close()
            else:
                del pipeline
        assert finalised.wait(30)
        eventually(lambda: not any(batch() is not None for batch in made))
    finally:
        gc.enable()


def test_a_source_may_close_its_own_pipeline():
    def source():
        pipeline.close()
        yield 1

    pipeline = fb.prefetch(source, "cpu")
    with pytest.raises(fb.Closed):
        list(pipeline)


def test_batches_outlive_their_pipeline():
    with fb.prefetch(itertools.repeat(np.ones(BIG)), "cpu") as pipeline:
        batch = next(pipeline)
    del pipeline
    assert sum(len(b) for b in fb.prefetch([np.zeros(BIG)] * 9, "cpu")) == 9 * BIG
    assert batch.all()


def test_nothing_spins_while_full_or_empty(gate):
    with fb.prefetch(itertools.repeat(np.ones(8 * BIG)), "cpu") as full:
        next(full)
        empty = fb.prefetch(behind(gate), "cpu")
        waiter = threading.Thread(target=list, args=(empty,))
        waiter.start()
        time.sleep(0.1)
        assert_idle()
        gate.set()
        waiter.join()


@pytest.mark.parametrize(
    "source",
    [
        "itertools.repeat(np.ones(1 << 23))",
        "itertools.repeat(np.ones(3))",
        "(time.sleep(999) for _ in [0])",
    ],
    ids=["copying", "handing over", "stuck"],
)
def test_python_exits_cleanly_while_daemon_threads_use_pipelines(source):
    run_script(f"""
        import itertools, threading, time, numpy as np, forebay as fb
        def consume():
            for _ in fb.prefetch({source}, "cpu"): pass
        for _ in range(3): threading.Thread(target=consume, daemon=True).start()
        held = iter(fb.prefetch({source}, "cpu"))
        time.sleep(0.2)
    """)


def test_a_daemon_thread_that_wakes_during_shutdown_does_not_abort():
    run_script("""
        import sys, threading, time, types
        from forebay import _native
        lane = _native.Lane(_native.Counters("test"), [], 1, False)
        threading.Thread(target=lane.front, daemon=True).start()
        time.sleep(0.2)
        class Late:
            def __del__(self, lane=lane, sleep=time.sleep):
                lane.close()
                sleep(0.3)
        sys.modules["late"] = types.ModuleType("late")
        sys.modules["late"].late = Late()
    """)


@pytest.mark.parametrize("calls", [50, 10**9], ids=["short batches", "an endless batch"])
def test_python_exits_cleanly_while_the_source_is_inside_torch(calls):
    run_script(f"""
        import torch, forebay as fb
        def source():
            x = torch.rand(300, 300)
            yield x
            while True:
                for _ in range({calls}): y = x @ x
                yield y
        batches = iter(fb.prefetch(source, "cpu", depth=1000))
        next(batches)
    """)


def test_a_forked_child_keeps_batches_and_leaves_the_parents_pipeline_alone():
    output = run_script("""
        import gc, os, sys, numpy as np, torch, forebay as fb
        data = torch.arange(40.0)[:, None].expand(40, 1 << 16)
        pipeline = fb.prefetch(torch.utils.data.DataLoader(data, 1, num_workers=1), "cpu")
        batches = iter(pipeline)
        first, second = next(batches), next(batches)
        if (child := os.fork()) == 0:
            for use in (lambda: next(batches), lambda: iter(pipeline), pipeline.stats):
                try: use()
                except RuntimeError as error: assert "after a fork" in str(error)
                else: raise AssertionError(use)
            assert second.numpy().min() == second.numpy().max() == 1
            second.numpy()[:] = -1
            pipeline.close()
            del pipeline, batches, first
            gc.collect()
            assert [b.sum() for b in fb.prefetch([np.ones(1 << 20)] * 3, "cpu")] == [1 << 20] * 3
            sys.stdout.flush()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        print([int(batch[0, -1]) for batch in (first, second, *batches)] == list(range(40)))
    """)
    assert output == "True"


def test_a_forked_child_exits_normally_while_the_parent_is_copying():
    run_script("""
        import itertools, os, sys, numpy as np, forebay as fb
        batches = iter(fb.prefetch(itertools.repeat(np.ones(1 << 21)), "cpu"))
        for _ in range(20):
            batch = next(batches)
            if (child := os.fork()) == 0: sys.exit(0 if batch.all() else 1)
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_importing_and_using_numpy_batches_imports_no_framework():
    output = run_script("""
        import sys, numpy as np, forebay as fb
        list(fb.prefetch([{"x": np.ones(3)}]))
        print({"torch", "jax", "tensorflow", "cupy"} & set(sys.modules))
    """)
    assert output == "set()"
