"""The consumer's end of a lane, which Ctrl-C cannot make lose a batch or repeat one."""

import threading
from typing import Any

from .. import _native


def closed_error(operation: str) -> _native.Closed:
    return _native.Closed(f"{operation}: the pipeline is closed. Make a new one.")


def not_an_ending(operation: str, error: BaseException) -> BaseException:
    """StopIteration from a container's own code would pass for the end of the batches."""
    if not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"{operation}: a container in the batch raised StopIteration.")
    wrapped.__cause__ = error
    return wrapped


class Receiver:
    def __init__(self, lane: _native.Lane) -> None:
        self._lane = lane
        self._lock = threading.RLock()
        self._undelivered: list[tuple[int, Any]] = []  # popped just as Ctrl-C came
        self._closed_at: int | None = None

    def take(self) -> Any:
        """The next batch. Whatever else ends the call, it is kept for the next."""
        built = None
        try:
            with self._lock:
                built = self._undelivered[-1] if self._undelivered else self._build()
                self._undelivered.clear()
                self._pop(built[0])
        except BaseException:
            if built:
                self._undelivered[:] = [built]
            raise
        return built[1]

    def delivered(self) -> int:
        """How many tickets have reached the user, as batches or as errors."""
        if self._closed_at is not None:
            return self._closed_at
        return self._undelivered[0][0] if self._undelivered else self._lane.popped()

    def _build(self) -> tuple[int, Any]:
        """Waits for the front ticket, and rebuilds its batch without popping it."""
        raise NotImplementedError

    def _pop(self, ticket: int) -> None:
        """May be repeated."""
        raise NotImplementedError

    def _close_lane(self) -> None:
        self._lane.close()
        self._closed_at = self.delivered()
        self._undelivered.clear()

    def _forget_parent(self) -> None:
        self._undelivered.clear()
        self._lock = threading.RLock()
