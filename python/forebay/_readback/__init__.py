"""Brings arrays to the host without stalling the loop, and never too early."""

import time

from . import dispatcher
from .future import Readback, check_timeout, time_left, timed_out
from .snapshot import Snapshot

__all__ = ["Readback", "flush", "readback"]


def readback(tree: object) -> Readback:
    """Returns a future of `tree` on the host, with the values that its arrays have now.

    torch tensors come back as CPU tensors, and all other arrays as NumPy's. On a GPU, "now" is this
    point of the current stream: the call does not wait for the device, and the arrays may be
    changed or freed straight after it.

    Raises TypeError for an array that has no dense values, and RuntimeError during graph capture.
    """
    return Snapshot(tree).send()


def flush(timeout: float | None = None) -> None:
    """Waits for all readbacks and callbacks so far, and for those that these callbacks start.

    Then raises the first error that nobody has collected, and forgets the others. Inside a
    callback it waits for readbacks only. It also runs at exit.
    """
    deadline = None if timeout is None else time.monotonic() + check_timeout("flush", timeout)
    here = dispatcher.current
    last = here.last_number()
    while futures := here.unfinished(last):
        if not all(future._wait(time_left(deadline)) for future in futures):
            raise timed_out("flush", timeout)
    here.raise_uncollected()
