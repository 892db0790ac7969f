"""`BatchIterator`, through which every loop takes its batches."""

import sys
import threading
from collections.abc import Callable
from typing import NoReturn, TypeVar

from .._base import events, lifetime
from .._base.errors import closed_error
from .._sampling.sampler import Sampler
from .._transfer.batch import END_OF_STREAM, BatchError, LostWorker
from .._tree.types import Nest
from .executor import Executor, Front, Stopped

_Self = TypeVar("_Self", bound="BatchIterator")


class BatchIterator:
    """One pass: takes an executor's batches in order, while a sampler says what they are to be.

    Ctrl-C cannot make it lose a batch or repeat one. A batch is popped only once it is built, each
    step may be repeated, and nothing is called between the last step and the return.

    What differs between pipelines is in the `_on_` methods.
    """

    def __init__(self, executor: Executor, sampler: Sampler) -> None:
        self._pass = executor, sampler

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "_pass"):
            self._on_drop()

    def __iter__(self: _Self) -> _Self:
        return self

    def __bool__(self) -> bool:
        return True

    def __next__(self, is_reported: bool = False) -> Nest:
        if (listener := events.listener) and not is_reported:
            subject = self._pass[0].context.subject
            return listener.on_next(
                subject, self._describe, BatchIterator.__next__, self, True
            ).result
        while True:
            executor, sampler = self._pass
            try:
                batch: Nest = self._take(executor, sampler)
                break
            except Stopped:
                pass
            except StopIteration:
                self._on_end()
                raise
            except BaseException as error:
                self._on_error(executor, error)
                raise
            exit_if_daemon_at_exit()
            self._on_stop(executor, sampler)
        if batch.__class__ is BatchError:
            try:
                raise batch.error  # type: ignore[misc]
            finally:
                batch.error = None  # or it would hold this frame, and so the workers, in a cycle
        return batch

    def _take(self, executor: Executor, sampler: Sampler) -> object:
        """The next batch or BatchError. Whatever else ends the call, it is kept for the next."""
        front = None
        try:
            with executor.lock:
                if executor.undelivered and not sampler.ended_by:
                    front = executor.undelivered[-1]
                    executor.undelivered.clear()
                else:
                    front = self._await_batch(executor, sampler)
                executor.pop(front[0], front[1].__class__ is not BatchError)
                sampler.advance(executor, front[0])
        except BaseException:
            if front:
                executor.undelivered[:] = [front]
            raise
        return front[1]

    def _await_batch(self, executor: Executor, sampler: Sampler) -> Front:
        """Waits for the next batch or BatchError, and leaves it in the lane."""
        while not sampler.exhausted:
            if executor.stopped or sampler.ended_by:
                executor.context.counters.read()  # raises in a forked child
                raise Stopped
            if not sampler.request(executor):
                sampler.exhausted = not (executor.stopped or sampler.ended_by)  # just now
                continue
            ticket, item = front = executor.front()
            if item is END_OF_STREAM:
                sampler.end_stream(executor, ticket)
            elif not isinstance(item, BatchError):
                return front
            elif type(item) is LostWorker:
                exit_if_daemon_at_exit()  # when multiprocessing ends the workers
                self._on_lost_worker(executor, item.take())
            elif item.warnings and sampler.may_leave_out(ticket):
                executor.warn(ticket, item)
            else:
                item.restore_cause()
                return front
            executor.pop(ticket, False)
            sampler.advance(executor, ticket)
        raise StopIteration

    def _describe(self) -> events.Description:
        return self._pass[0].context.describe()

    def _on_end(self) -> None:
        """The pass has no more batches. Called each time that is found."""
        self._pass[0].stop()

    def _on_drop(self) -> None:
        self._pass[0].stop()

    def _on_error(self, executor: Executor, error: BaseException) -> None:
        """Something other than a batch's own error, such as Ctrl-C, is about to be raised."""

    def _on_lost_worker(self, executor: Executor, error: BaseException) -> NoReturn:
        raise error

    def _on_stop(self, executor: Executor, sampler: Sampler) -> None:
        """The executor has been stopped. Raises, unless another can take its place."""
        operation = executor.context.operation
        if sampler.ended_by:
            raise RuntimeError(
                f"{operation}: this iterator was ended by {sampler.ended_by}. Use one loop at a "
                f"time, or one {operation} for each."
            )
        raise closed_error(operation)


def exit_if_daemon_at_exit() -> None:
    if lifetime.exiting and threading.current_thread().daemon:
        raise SystemExit from None  # ends the thread without a traceback
