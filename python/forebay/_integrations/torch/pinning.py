"""`pin_memory=True`: copies batches into torch's own pinned memory.

Only that memory is safe under the user's `non_blocking=True`, since torch then holds it back until
the copy is done. It could not do so for a block of ours.
"""

import contextlib
import warnings
from typing import Any

import torch

from ... import _native
from ..._base import lifetime
from ..._base.errors import not_an_ending
from ..._frameworks import torch_private
from ..._pipeline.executor import Ended, Feed
from ..._pipeline.processes import ProcessFeed
from ..._pipeline.source_thread import SourceThread
from ..._transfer.batch import BatchError
from . import OPERATION


def can_pin(device: str) -> bool:
    """Warns as torch does."""
    if device:
        warnings.warn(
            "pin_memory_device is deprecated, the current accelerator will be used as the device,"
            f"ignore pin_memory_device='{device}'.",
            stacklevel=5,
        )
    if not torch.accelerator.is_available():
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found, then device pinned "
            "memory won't be used.",
            stacklevel=5,
        )
        return False
    return True


def pinned(batch: Any) -> Any:
    """The batch, or a Signal."""
    try:
        return torch_private.pinner()(batch)
    except Exception as error:
        return BatchError("error", not_an_ending(OPERATION, error))


class Pinner:
    """Takes another feed's batches on a thread, so that the copy overlaps the step."""

    def __init__(self, inner: Feed, depth: int, counters: _native.Counters) -> None:
        self.lane = _native.Lane(counters, [], depth, False)
        self._inner = inner
        self._results: dict[int, tuple[Any, int]] = {}  # with the worker that made each
        self._timeout = None
        if isinstance(inner, ProcessFeed):
            self._timeout, inner.timeout = inner.timeout, None
        self._reader: SourceThread | None = SourceThread("forebay-pin")
        self._device = torch.accelerator.current_device_index()
        torch.get_num_threads()  # settles this thread's number, before the other sets its own
        lifetime.register(self)
        self._reader.start(self._run)

    def _run(self, _settings: object) -> None:
        inner, lane = self._inner, self.lane
        torch.set_num_threads(1)  # as torch's does, or each copy would take every core
        with contextlib.suppress(Exception):  # pinning will then say what is wrong
            torch.accelerator.set_device_index(self._device)
        with contextlib.suppress(_native.Closed, Ended):
            while self._pin_one(inner, lane):
                pass
        self._results = self._results if not inner.stopped else {}

    def _pin_one(self, inner: Feed, lane: _native.Lane) -> bool:
        number, origin, goes_on = lane.claim(), 0, True
        try:
            ticket, item = inner.front()
            goes_on = ticket >= 0
            if goes_on:
                origin = inner.lane.origin()
                (inner.discard if type(item) is BatchError else inner.pop)(ticket)
            item = item if type(item) is BatchError else pinned(item)
        except (_native.Closed, Ended):
            raise
        except BaseException as error:
            item = BatchError("error", not_an_ending(OPERATION, error))
            if inner.lane.popped() == number and inner.lane.has_front():
                origin = inner.lane.origin()  # the error takes its place, to keep the lanes in step
                inner.discard(number)
        self._results[number] = item, origin
        lane.put([], [], False)
        return goes_on

    def front(self) -> tuple[int, Any]:
        inner = self._inner
        try:
            if not isinstance(inner, ProcessFeed):
                ticket = self.lane.front()
            elif (ticket := inner.await_front(self.lane, self._timeout)) is None:
                return -1, inner.mourn()
            return ticket, self._results[ticket][0]  # type: ignore[index,return-value]
        except (_native.Closed, KeyError):
            raise Ended from None

    def origin(self, ticket: int) -> int:
        return self._results.get(ticket, (None, 0))[1]  # another thread may have stopped it

    def pop(self, ticket: int) -> None:
        self.lane.pop(ticket)
        self._results.pop(ticket, None)

    def discard(self, ticket: int) -> None:
        self.lane.discard(ticket)
        self._results.pop(ticket, None)

    def stop(self) -> None:
        self.lane.close()
        self._inner.stop()
        self._results.clear()

    def join(self, timeout: float) -> bool:
        return self._reader is None or self._reader.join(timeout)

    def interrupt(self) -> None:
        if self._reader:
            self._reader.interrupt()

    def disown(self) -> None:
        self._reader = None
