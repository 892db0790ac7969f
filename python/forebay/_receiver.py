"""The consumer's end of a lane, which Ctrl-C cannot make lose a batch or repeat one."""

import threading
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from . import _native

_Note = TypeVar("_Note")


@dataclass(slots=True)
class Failure:
    error: Any

    def take(self, operation: str) -> BaseException:
        """Gives the error up, or its traceback would keep it alive through the raising frame."""
        error, self.error = self.error, None
        if not isinstance(error, StopIteration):
            return error  # type: ignore[no-any-return]
        wrapped = RuntimeError(f"{operation}: a container in the batch raised StopIteration.")
        wrapped.__cause__ = error
        return wrapped


def closed_error(operation: str) -> _native.Closed:
    return _native.Closed(f"{operation}: the pipeline is closed. Make a new one.")


class Receiver(Generic[_Note]):
    """What cannot go into the lane stays here as a note, filed under its ticket."""

    def __init__(self, operation: str, lane: _native.Lane) -> None:
        self._operation = operation
        self._lane = lane
        self._notes: dict[int, _Note | Failure] = {}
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
        self._lane.pop(ticket)
        self._notes.pop(ticket, None)

    def _discard(self, ticket: int) -> None:
        self._lane.discard(ticket)
        self._notes.pop(ticket, None)

    def _note_at(self, ticket: int) -> _Note:
        note = self._notes.get(ticket)
        if note is None:
            raise closed_error(self._operation)
        if isinstance(note, Failure):
            self._notes.pop(ticket, None)
            raise note.take(self._operation)
        return note

    def _close_lane(self) -> None:
        self._lane.close()
        self._closed_at = self.delivered()
        self._notes.clear()
        self._undelivered.clear()

    def _forget_parent(self) -> None:
        self._undelivered.clear()
        self._lock = threading.RLock()
