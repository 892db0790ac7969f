"""Ctrl-C, closing, forks and exit: every wait ends, and nothing is lost or left behind."""

import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import forebay as fb
from loading import (
    MAIN_WAYS,
    PRELUDE,
    Gated,
    Made,
    flat,
    is_running,
    listed,
    load,
    loader_threads,
    worker_pids,
)
from support import assert_idle, eventually, interrupted, run_script, take_under_interrupts

PACKAGE = os.path.dirname(fb.__file__)


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_ctrl_c_ends_the_wait_for_a_stuck_sample_and_loses_nothing(way):
    dataset, others = Gated(9, at=3), worker_pids()
    with load(dataset, 3, way) as loader:
        batches = iter(loader)
        first, workers = next(batches), worker_pids() - others
        with interrupted():
            next(batches)
        eventually(lambda: not any(map(is_running, workers)))
        assert loader.state_dict()["offset"] == 3
        dataset.open()
        assert flat([first, *batches]) == flat(loader) == list(range(9))


@pytest.mark.parametrize("way", ["thread", "inline", "native"])
def test_ctrl_c_at_any_moment_loses_nothing(way):
    dataset, way = (np.arange(20_000), "thread") if way == "native" else (Made(20_000), way)
    with load(dataset, 1, way) as loader:
        batches = iter(loader)
        assert take_under_interrupts(lambda: next(batches)[0], 20_000) == list(range(20_000))


@contextlib.contextmanager
def ctrl_c_at_call(number):
    """Interrupts that call of one of Forebay's functions. The list says whether there was one."""
    calls, pressed, pid = itertools.count(), [], os.getpid()

    def trace(frame, _event, _argument):
        is_ours = frame.f_code.co_filename.startswith(PACKAGE) and os.getpid() == pid
        if is_ours and next(calls) == number:
            pressed.append(True)
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield pressed
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_ctrl_c_in_any_function_of_next_loses_nothing(way):
    with load(Made(400), 1, way) as loader:
        batches, seen = iter(loader), []
        for number in range(40):
            with ctrl_c_at_call(number):
                seen.append(next(batches))
            seen.append(next(batches))
        assert flat([*seen, *batches]) == list(range(400))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", ["process", "thread"])
def test_ctrl_c_in_any_function_of_iter_leaves_the_loader_usable(way):
    with load(Made(6), 2, way, workers=1) as loader:
        for number in itertools.count():
            next(iter(loader))
            with ctrl_c_at_call(number) as pressed:
                iter(loader)
            assert flat(loader) == list(range(6))
            if not pressed:
                break


@pytest.mark.parametrize("way", ["process", "thread"])
def test_an_iterator_that_is_being_closed_never_runs_into_the_next_epoch(way, monkeypatch):
    loader = load(Made(4), 2, way)
    batches, outcome = iter(loader), []
    next(batches), next(batches)
    run = loader._epochs._turn.run
    close_lane = run._close_lane

    def ask_then_close():  # as another thread might
        monkeypatch.undo()
        eventually(run.feed.lane.has_front)
        with contextlib.suppress(fb.Closed, StopIteration):
            outcome.append(next(batches))
        close_lane()

    monkeypatch.setattr(run, "_close_lane", ask_then_close)
    loader.close()
    assert outcome == []


def test_an_old_iterator_that_is_collected_during_iter_spares_the_new_workers(monkeypatch):
    with load(Made(6), 2, persistent=False) as loader:
        old = [iter(loader)]
        start = fb._loading.runs.Run.in_processes
        monkeypatch.setattr(
            fb._loading.runs.Run, "in_processes", lambda *given: old.clear() or start(*given)
        )
        assert flat(loader) == list(range(6))


@pytest.mark.parametrize("way", ["process", "thread"])
def test_closing_wakes_a_consumer_that_waits_for_a_stuck_sample(way):
    dataset, others = Gated(4, at=0), worker_pids()
    loader = load(dataset, 2, way)
    batches = iter(loader)
    eventually(dataset.is_stuck)
    workers = worker_pids() - others
    closer = threading.Timer(0.05, loader.close)
    closer.start()
    with pytest.raises(fb.Closed):
        next(batches)
    closer.join()
    eventually(lambda: not any(map(is_running, workers)))
    dataset.open()
    with pytest.raises(fb.Closed):
        iter(loader)
    loader.close()


@pytest.mark.parametrize("ending", ["close", "drop", "not persistent"])
@pytest.mark.parametrize("way", ["process", "thread"])
def test_workers_end_without_the_garbage_collector(way, ending):
    pids, threads = worker_pids(), loader_threads()
    gc.disable()
    try:
        loader = load(Made(100), 2, way, persistent=ending != "not persistent")
        batches = iter(loader)
        batch = next(batches)
        pids, threads = worker_pids() - pids, loader_threads() - threads
        assert len(pids | threads) == 2
        if ending == "close":
            loader.close()
        else:
            loader = None if ending == "drop" else loader
            assert next(batches).tolist() == [2, 3]
            del batches
        eventually(lambda: not any(map(is_running, pids)) and not threads & loader_threads())
    finally:
        gc.enable()
    assert batch.tolist() == [0, 1]


def test_one_thread_is_never_joined_by_a_second_in_the_dataset():
    inside, most = set(), []

    def make(index):
        inside.add(threading.get_ident())
        time.sleep(0.005)
        most.append(len(inside))
        inside.discard(threading.get_ident())
        return index

    with load(Made(50, make), 2, "thread", workers=1) as loader:
        for _ in range(5):
            next(iter(loader))
    assert max(most) == 1


def test_workers_outlive_the_thread_that_forked_them():
    with load(Made(400), 2) as loader:
        held = []
        thread = threading.Thread(target=lambda: held.append(iter(loader)))
        thread.start(), thread.join()
        time.sleep(0.05)
        assert flat(held[0]) == list(range(400))


def test_two_loaders_end_apart():
    others = worker_pids()
    first = load(Made(40), 2)
    next(iter(first))
    workers = worker_pids() - others
    with load(Made(40), 2) as second:
        batches = iter(second)
        first.close()
        eventually(lambda: not any(map(is_running, workers)))
        assert flat(batches) == list(range(40))


def test_workers_leave_a_terminals_ctrl_c_to_the_trainer():
    others = worker_pids()
    with load(Made(400), 2) as loader:
        batches = iter(loader)
        for pid in worker_pids() - others:
            os.kill(pid, signal.SIGINT)
        assert len(listed(batches)) == 200


def test_nothing_spins_while_the_loop_is_busy():
    loaders = [load(Made(999), 1), load(Made(999), 1, "thread"), load(np.arange(999), 1)]
    held = list(map(iter, loaders))
    list(map(next, held))
    time.sleep(0.1)
    assert_idle()


@pytest.mark.parametrize("way", ["process", "spawn", "forkserver"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda each: each.name)
def test_no_worker_or_segment_outlives_a_killed_trainer(way, number):
    script = f"""{PRELUDE}
        batches = iter(load([0, 9999, 9999], 1, {way!r}, collate=sleep_for_the_first))
        next(batches)
        print(*worker_pids(), flush=True)
        next(batches)
    """
    segments = set(os.listdir("/dev/shm"))
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)], stdout=subprocess.PIPE, text=True
    ) as trainer:
        workers = list(map(int, trainer.stdout.readline().split()))
        maps = "".join(open(f"/proc/{pid}/maps").read() for pid in workers)  # noqa: SIM115
        trainer.send_signal(number)
    assert workers
    eventually(lambda: not any(map(is_running, workers)))
    assert not any(name in maps for name in set(os.listdir("/dev/shm")) - segments)


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_python_exits_cleanly_with_loaders_running_stuck_and_in_daemon_threads(way):
    run_script(f"""{PRELUDE}
        def deaf(index):
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(9999)
        def consume(loader):
            while True:
                for _ in loader: pass
        held = [iter(load(dataset, 2, {way!r})) for dataset in (Made(99, wide), Made(9, deaf))]
        for dataset in (Made(9, wide), Made(9), np.ones((9, WIDE)), Made(9, deaf)):
            threading.Thread(target=consume, args=[load(dataset, 2, {way!r})], daemon=True).start()
        time.sleep(0.3)
    """)


@pytest.mark.parametrize("way", [*MAIN_WAYS, "native"])
def test_a_forked_child_cannot_use_the_loader_and_exits_without_harming_it(way):
    run_script(f"""{PRELUDE}
        way, dataset = {way!r}, Made(60, wide)
        if way == "native":
            way, dataset = "thread", np.stack([wide(index) for index in range(60)])
        loader = load(dataset, 1, way)
        batches = iter(loader)
        for index in range(60):
            assert is_wide(next(batches), [index])
            if index in (0, 9) and (child := os.fork()) == 0:
                for use in (batches.__next__, loader.__iter__, loader.stats, loader.state_dict):
                    try: use()
                    except RuntimeError as error: assert "after a fork" in str(error), error
                    else: raise AssertionError(use)
                assert flat(load(Made(5), 2)) == list(range(5))
                if index:
                    loader.close()
                    del loader, batches, use
                    gc.collect()
                sys.exit(0)
            assert index not in (0, 9) or os.waitpid(child, 0)[1] == 0
    """)


def test_a_child_forked_while_another_thread_waits_for_a_batch_does_not_hang():
    run_script(f"""{PRELUDE}
        dataset = Gated(2, at=0)
        batches = iter(load(dataset, 1, "inline"))
        waiter = threading.Thread(target=next, args=[batches])
        waiter.start()
        while not dataset.is_stuck(): time.sleep(0.01)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            try: next(batches)
            except RuntimeError: os._exit(0)
            os._exit(1)
        dataset.open()
        assert os.waitpid(child, 0)[1] == 0
    """)
