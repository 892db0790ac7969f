"""Memory that a framework copies from is kept until its fence has returned, and no longer."""

import threading
import types
import weakref

import pytest

from forebay._frameworks import slots_adapter
from forebay._frameworks.transfer_thread import MAX_FENCES, TransferThread
from support import eventually


class Memory:
    def export(self):
        return self


def send(transfers, copy_from_slots):
    """Returns what tells whether the memory is still held."""
    memory, sender = Memory(), types.SimpleNamespace(NAME="jax", copy_from_slots=copy_from_slots)
    held = weakref.ref(memory)
    try:
        slots_adapter.send(sender, [memory], None, transfers)()
    except LookupError as error:
        error.__traceback__ = None
    return held


def fenced_by(fence):
    return lambda _exports, _device: ([], fence)


def fail(*_arguments):
    raise LookupError


def test_memory_is_held_until_its_fence_returns():
    entered, done = threading.Event(), threading.Event()
    held = send(TransferThread(1), fenced_by(lambda: entered.set() or done.wait(10)))
    assert entered.wait(10)
    assert held()
    done.set()
    eventually(lambda: held() is None)


@pytest.mark.parametrize("copy", [fail, fenced_by(fail)], ids=["the copy", "the fence"])
def test_memory_is_never_reused_after_a_failure(copy):
    transfers = TransferThread(1)
    held = send(transfers, copy)
    transfers.start(bool, "fence")()
    assert held()


@pytest.mark.parametrize(("settles", "sends"), [(True, 1), (False, MAX_FENCES + 2)])
def test_the_consumer_waits_at_depth_zero_and_when_it_is_far_ahead(settles, sends):
    transfers, done = TransferThread(1), threading.Event()
    transfers.settles = settles
    for _ in range(sends - 1):
        send(transfers, fenced_by(lambda: done.wait(10)))
    threading.Timer(0.1, done.set).start()
    send(transfers, fenced_by(lambda: done.wait(10)))
    assert done.is_set()


def test_many_consumers_may_wait_for_the_same_few_fences():
    transfers, done, through = TransferThread(1), threading.Event(), []
    for _ in range(MAX_FENCES + 1):
        transfers.hold(None, done.wait)
    threads = [
        threading.Thread(target=lambda: through.append(transfers.await_fences())) for _ in range(8)
    ]
    for thread in threads:
        thread.start()
    done.set()
    for thread in threads:
        thread.join()
    assert len(through) == 8
