"""A program that ends, forks or is killed with pipelines running leaves nothing, in silence."""

import json
import os
import signal
import threading

import pytest

from cases import CASES, NOT_FORKED, each_case, has_processes
from loading import is_running
from support import eventually
from watching import is_in_next


def together(name_of):
    """An exit is slow, so the cases with the same name share one."""
    groups = {}
    for case in CASES:
        groups.setdefault(name_of(case), []).append(case)
    return pytest.mark.parametrize("cases", groups.values(), ids=list(groups))


@together(lambda case: "drop-in " * (case.kind == "drop-in") + case.executor)
def test_python_exits_cleanly_while_batches_are_made_and_daemon_threads_take_them(
    cases, run_program
):
    run_program("exit_while_busy", cases)


def test_python_exits_cleanly_while_samples_are_stuck(run_program):
    workers = run_program("exit_while_stuck", [case for case in CASES if case.runs_python]).split()
    assert workers
    assert not any(map(is_running, workers))


def test_blocks_that_unfinished_generators_leave_at_exit_end_in_silence(run_program):
    run_program("exit_inside_blocks", CASES)


@each_case(has_processes, also=NOT_FORKED)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda each: each.name)
def test_no_worker_or_segment_outlives_a_killed_trainer(case, number, run_program):
    segments = set(os.listdir("/dev/shm"))
    workers, maps = json.loads(run_program("be_killed", [case], number, status=-number))
    assert workers
    eventually(lambda: not any(map(is_running, workers)))
    assert not any(name in maps for name in set(os.listdir("/dev/shm")) - segments)


@together(lambda case: case.executor)
def test_a_forked_child_keeps_batches_cannot_use_the_pipeline_and_exits_without_harming_it(
    cases, run_program
):
    run_program("fork", cases)


def test_forked_children_exit_normally_while_the_parent_is_copying(run_program):
    run_program("fork_often", [case for case in CASES if case.executor in ("threads", "native")])


@each_case(lambda case: case.runs_python)
def test_a_child_forked_while_another_thread_waits_for_a_batch_does_not_hang(case, gate):
    with case.open(3, gate) as pipeline:
        batches = iter(pipeline)
        next(batches)
        waiter = threading.Thread(target=next, args=[batches])
        waiter.start()
        eventually(lambda: gate.is_reached() and is_in_next(waiter.ident))
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                next(batches)
            except RuntimeError as error:
                os._exit("after a fork" not in str(error))
            finally:
                os._exit(2)
        gate.open()
        waiter.join()
        assert os.waitpid(child, 0)[1] == 0
        assert case.numbers(batches) == [2]
