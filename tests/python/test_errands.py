"""Memory that a framework copies from is kept until its fence has returned, and no longer."""

import threading
import types
import weakref

import pytest

from forebay._errands import MOST_FENCES, Errands
from forebay._frameworks import slots_adapter
from support import eventually


class Memory:
    def export(self):
        return self


def send(errands, copy_from_slots):
    """Returns what tells whether the memory is still held."""
    memory, sender = Memory(), types.SimpleNamespace(NAME="jax", copy_from_slots=copy_from_slots)
    held = weakref.ref(memory)
    try:
        slots_adapter.send(sender, [memory], None, errands)()
    except LookupError as error:
        error.__traceback__ = None
    return held


def fenced_by(fence):
    return lambda _exports, _device: ([], fence)


def fail(*_arguments):
    raise LookupError


def test_memory_is_held_until_its_fence_returns():
    entered, done = threading.Event(), threading.Event()
    held = send(Errands(1), fenced_by(lambda: entered.set() or done.wait(10)))
    assert entered.wait(10)
    assert held()
    done.set()
    eventually(lambda: held() is None)


@pytest.mark.parametrize("copy", [fail, fenced_by(fail)], ids=["the copy", "the fence"])
def test_memory_is_never_reused_after_a_failure(copy):
    errands = Errands(1)
    held = send(errands, copy)
    errands.start(bool, "fence")()
    assert held()


@pytest.mark.parametrize(("settles", "sends"), [(True, 1), (False, MOST_FENCES + 2)])
def test_the_consumer_waits_at_depth_zero_and_when_it_is_far_ahead(settles, sends):
    errands, done = Errands(1), threading.Event()
    errands.settles = settles
    for _ in range(sends - 1):
        send(errands, fenced_by(lambda: done.wait(10)))
    threading.Timer(0.1, done.set).start()
    send(errands, fenced_by(lambda: done.wait(10)))
    assert done.is_set()


def test_many_consumers_may_wait_for_the_same_few_fences():
    errands, done, through = Errands(1), threading.Event(), []
    for _ in range(MOST_FENCES + 1):
        errands.hold(None, done.wait)
    threads = [
        threading.Thread(target=lambda: through.append(errands.await_fences())) for _ in range(8)
    ]
    for thread in threads:
        thread.start()
    done.set()
    for thread in threads:
        thread.join()
    assert len(through) == 8
