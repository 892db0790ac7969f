"""The future that `readback` and `then` return."""

import concurrent.futures
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from numbers import Real
from typing import Any, Protocol

import numpy as np

from .._frameworks import Array, DType
from . import dispatcher


class Part(Protocol):
    """One transfer. It tells the future, through `_advance`, when it is done."""

    def done(self) -> bool: ...

    def wait(self, timeout: float | None) -> bool: ...


def check_timeout(operation: str, timeout: object) -> float:
    if not isinstance(timeout, Real) or timeout != timeout:
        raise TypeError(f"{operation}: timeout={timeout!r} is not a number of seconds, or None.")
    return min(float(timeout), threading.TIMEOUT_MAX / 2)


def time_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - time.monotonic())


# Before Python 3.11 these are two classes, and callers may catch either.
_TIMEOUTS = tuple(dict.fromkeys([concurrent.futures.TimeoutError, TimeoutError]))
_Timeout: type[Exception] = type("TimeoutError", _TIMEOUTS, {}) if _TIMEOUTS[1:] else TimeoutError


def timed_out(operation: str, timeout: float | None) -> Exception:
    return _Timeout(f"{operation}: not finished after {timeout} s. Nothing was lost.")


class Readback(Future[Any]):
    """A `concurrent.futures.Future` of values on the host. `readback` and `then` make them.

    `float()`, `int()`, `bool()`, `format()` and `np.asarray()` wait for the value; `repr()` does
    not. A readback cannot be cancelled. A callback can, until it starts.
    """

    __module__ = "forebay"

    # A readback is built from its parts, by the first thread to find them all done.
    _parts: Sequence[Part] = ()
    _build: Callable[[], object] | None = None
    _held: object = None  # what the parts are reading
    _runs_user_code = _error_was_returned = False
    _number = 0

    def then(self, fn: Callable[..., object], /, *args: object) -> "Readback":
        """Calls `fn(value, *args)` on the callback thread, and returns a future of what it gives.

        Callbacks run one at a time, in the order of these calls. If this future fails, `fn` is not
        called, and the new one has the same error.
        """
        if not callable(fn):
            raise TypeError(f"then: {fn!r} is not callable. Pass the function, not its result.")
        here = dispatcher.current
        here.callbacks.await_room()
        future = _callback_future()
        here.callbacks.submit(functools.partial(future._call, self, fn, args))
        here.track(future)
        return future

    def result(self, timeout: float | None = None) -> Any:
        """Waits for the value, and never for callbacks. A timeout or Ctrl-C loses nothing."""
        error = self._outcome("result", timeout)
        if error is None:
            return self._result
        try:
            raise error
        finally:
            del self, error  # or the traceback would make a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits, and returns the error or None. `flush` then no longer raises it.

        Once it has returned an error, `bool()` is True, as for any future, and does not raise.
        """
        error = self._outcome("exception", timeout)
        self._error_was_returned = error is not None
        return error

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        self._advance()
        return self._has_ended()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """As Future's, but on a thread of their own, where they delay no result and no `then`."""
        if self.done():
            super().add_done_callback(fn)
            return
        marker = _callback_future()  # for flush to wait on
        super().add_done_callback(functools.partial(_call_later, fn, marker))
        dispatcher.current.track(marker)

    def __float__(self) -> float:
        return float(self.result())

    def __int__(self) -> int:
        return int(self.result())

    def __bool__(self) -> bool:
        # wait(return_when=FIRST_EXCEPTION) asks for exception(), and then takes the future's truth.
        return self._error_was_returned or bool(self.result())

    def __format__(self, specification: str) -> str:
        return format(self.result(), specification)

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> Array:
        array = np.asarray(self.result(), dtype)
        return array.copy() if copy else array

    def _has_ended(self) -> bool:
        return self._state not in ("PENDING", "RUNNING")

    def _outcome(self, operation: str, timeout: float | None) -> BaseException | None:
        if self._state != "FINISHED":
            limit = None if timeout is None else check_timeout(operation, timeout)
            if limit is None and self._would_wait_for_itself():
                raise RuntimeError(
                    f"{operation}: a callback cannot wait for itself or a later one, since they "
                    "run in order. Wait for the readback instead, or chain them with then()."
                )
            if not self._wait(limit):
                raise timed_out(operation, timeout)
            if self._state != "FINISHED":
                raise CancelledError
        if self._exception is not None:
            dispatcher.current.collect(self._exception)
        return self._exception

    def _would_wait_for_itself(self) -> bool:
        in_callback = self._runs_user_code and dispatcher.current.callbacks.is_current()
        return in_callback and not self._has_ended()

    def _wait(self, timeout: float | None) -> bool:
        """Says whether it ended in time. Collects no error."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if not all(part.wait(time_left(deadline)) for part in self._parts):
            return False
        self._advance()
        if self._has_ended():
            return True
        with self._condition:
            return self._condition.wait_for(self._has_ended, time_left(deadline))

    def _expect(self, parts: Sequence[Part], build: Callable[[], object]) -> None:
        here = dispatcher.current
        self._number = here.next_number()
        self._state = "RUNNING"
        self._parts = parts
        self._build = build
        here.track(self)
        self._advance()  # a part that was done already found nothing to build

    def _advance(self) -> None:
        """Finishes a readback whose parts are done. After an interrupt it may be tried again."""
        if self._build is None:
            return
        for part in self._parts:
            if not part.done():
                return
        with self._condition:
            if self._build is not None and not self._has_ended():
                try:
                    value = self._build()
                except Exception as error:
                    self._fail(error)
                else:
                    self.set_result(value)
            self._build = self._held = None
            self._parts = ()
        dispatcher.current.pending.pop(self, None)

    def _fail(self, error: BaseException) -> None:
        dispatcher.current.record_error(error)
        self.set_exception(error)

    def _call(
        self, source: "Readback", fn: Callable[..., object], args: tuple[object, ...]
    ) -> None:
        here = dispatcher.current
        if not self._has_ended():
            source._wait(None)
            if source.cancelled():
                self.cancel()
        if self.set_running_or_notify_cancel():
            here.running_number = self._number
            if source._exception is not None:
                self.set_exception(source._exception)
            else:
                try:
                    value = fn(source._result, *args)
                except BaseException as error:
                    self._fail(error)
                else:
                    self.set_result(value)
        here.pending.pop(self, None)

    def _disown(self) -> None:
        """In a forked child, which has none of the threads that would finish it."""
        self._condition = threading.Condition()
        self._parts, self._build = (), None
        if not self._has_ended():
            self._exception = RuntimeError(
                "readback: this future belongs to the parent process, and was unfinished at the "
                "fork. Call result() or flush() before forking."
            )
            self._state = "FINISHED"


def finished(value: object) -> Readback:
    future = Readback()
    future._result, future._state = value, "FINISHED"
    return future


def _callback_future() -> Readback:
    future = Readback()
    future._runs_user_code, future._number = True, dispatcher.current.next_number()
    return future


def _call_later(fn: Callable[[Any], object], marker: Readback, source: Readback) -> None:
    def call() -> None:
        try:
            Future.add_done_callback(source, fn)  # calls it now, and logs what it raises
        except BaseException as error:
            here.record_error(error)
        marker.set_result(None)
        here.pending.pop(marker, None)

    here = dispatcher.current
    here.done_callbacks.submit(call)
