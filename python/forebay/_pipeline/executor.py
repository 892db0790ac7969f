"""A feed is a loader's lane, with whatever fills it: threads, processes or the native gather.

The loader decides what each ticket stands for, and how far the feed may go.
"""

from collections.abc import Sequence
from typing import Any

from .. import _native
from .._base import lifetime
from .._base.errors import not_an_ending
from .._base.warning import warn
from .._transfer.batch import BatchError, BatchSpec, BatchWarning, Unpacker
from .context import PipelineContext
from .source_thread import SourceThread

ON_DEVICE = 2  # the rest of what is read ahead waits on the host
SMALL_BATCHES_BYTES = 4 << 20  # "auto" goes deeper up to this, so that producers wake less often
MAX_SKIP_WARNINGS = 20


class Ended(Exception):  # noqa: N818
    """The feed was stopped."""


class Feed:
    """With no `producers`, the consumer does the work. `depth` overrides the delivery's."""

    _readers: Sequence[SourceThread] = ()  # its Python threads

    def __init__(self, context: PipelineContext, producers: int, depth: int | None = None) -> None:
        self.context = context
        self.stopped = False
        asked = context.depth if depth is None else depth
        self.reads_ahead = producers > 0 and asked != 0
        self.usual_depth = max(2, 2 * producers)
        self.depth = (asked or self.usual_depth) if self.reads_ahead else 1
        self._most = max(16, 4 * self.usual_depth) if self.reads_ahead and asked is None else 0
        self._largest = self._remarked = -1
        context.depth_in_use = self.depth if self.reads_ahead else 0
        self.lane = context.open_lane(self.depth, context.depth == 0, ON_DEVICE)
        self._unpacker = Unpacker(self.lane)
        lifetime.register(self)

    def can_go_on(self) -> bool:
        """Whether it may serve another epoch."""
        return not self.stopped

    def front(self) -> tuple[int, Any]:
        """Waits for the oldest ticket, and rebuilds its batch, or a Signal, without popping it."""
        try:
            ticket, spec = self._front()
            if isinstance(spec, BatchError):
                return ticket, spec
            arrays = self._unpacker.receive(ticket, spec)
        except _native.Closed:
            raise Ended from None
        if spec.plan.bytes > self._largest and self._most:
            self._deepen(spec.plan.bytes)
        try:
            batch = spec.build(arrays)
        except Exception as error:  # which would come again
            return ticket, BatchError("error", not_an_ending(self.context.operation, error))
        if spec.warnings or self.context.placement.warning:
            self.pass_on(ticket, spec.warnings)
        return ticket, batch

    def pop(self, ticket: int) -> None:
        self.lane.pop(ticket)
        if self._unpacker.looks_ahead:
            self._unpacker.look_ahead(self._peek)

    def discard(self, ticket: int) -> None:
        """Pops a Signal."""
        self.lane.discard(ticket)

    def _front(self) -> tuple[int, BatchSpec | BatchError]:
        raise NotImplementedError

    def _peek(self, ticket: int) -> BatchSpec | BatchError | None:
        """The note of the front ticket, which has arrived. Changes nothing."""
        raise NotImplementedError

    def _deepen(self, size: int) -> None:
        self._set_depth(self._depth_for(size))
        self._largest = size

    def _depth_for(self, size: int) -> int:
        return max(self.usual_depth, min(self._most, SMALL_BATCHES_BYTES // (size + 1)))

    def _set_depth(self, depth: int) -> None:
        self.depth = self.context.depth_in_use = depth
        self.lane.set_depth(depth)

    def pass_on(self, ticket: int, warnings: Sequence[BatchWarning]) -> None:
        """Once for a ticket, even if warnings are errors and it is asked for again."""
        context, texts = self.context, []
        for kind, text in warnings if ticket != self._remarked else ():
            if kind == "skip":
                context.skipped += 1
                if context.skipped == MAX_SKIP_WARNINGS:
                    texts.append(f'{text}\nLater ones are only counted, in stats()["skipped"].')
                elif context.skipped < MAX_SKIP_WARNINGS:
                    texts.append(text)
            elif text not in context.warned:
                context.warned.add(text)
                texts.append(text)
        self._remarked = ticket
        for text in texts:
            warn(text)
        context.placement.issue_warning(7)

    def stop(self) -> None:
        self.stopped = True
        self.lane.close()
        self._unpacker.drop()

    def join(self, timeout: float) -> bool:
        return lifetime.join_all((reader.join for reader in self._readers), timeout)

    def interrupt(self) -> None:
        for reader in self._readers:
            reader.interrupt()

    def disown(self) -> None:
        self._readers = ()


def count_threads(context: PipelineContext, workers: int) -> int:
    """`prefetch` gives a thread to a loader that has none, and depth 0 takes all away."""
    return 0 if context.depth == 0 else workers or int(context.reads_ahead)
