"""A feed is a loader's lane, with whatever fills it: threads, processes or the native gather.

The loader decides what each ticket stands for, and how far the feed may go.
"""

from collections.abc import Sequence
from typing import Any

from .. import _lifetime, _native
from .._batch import Note, Remark, Signal, Unpacker
from .._delivery import Delivery
from .._reader import Reader
from .._receiver import not_an_ending
from .._warnings import warn

ON_DEVICE = 2  # the rest of what is read ahead waits on the host
SMALL_BATCHES_BYTES = 4 << 20  # "auto" goes deeper up to this, so that producers wake less often
MOST_SKIP_WARNINGS = 20


class Ended(Exception):  # noqa: N818
    """The feed was stopped."""


class Feed:
    """With no `producers`, the consumer does the work. `depth` overrides the delivery's."""

    _readers: Sequence[Reader] = ()  # its Python threads

    def __init__(self, delivery: Delivery, producers: int, depth: int | None = None) -> None:
        self.delivery = delivery
        self.stopped = False
        asked = delivery.depth if depth is None else depth
        self.reads_ahead = producers > 0 and asked != 0
        self.usual_depth = max(2, 2 * producers)
        self.depth = (asked or self.usual_depth) if self.reads_ahead else 1
        self._most = max(16, 4 * self.usual_depth) if self.reads_ahead and asked is None else 0
        self._largest = self._remarked = -1
        delivery.depth_in_use = self.depth if self.reads_ahead else 0
        self.lane = delivery.open_lane(self.depth, delivery.depth == 0, ON_DEVICE)
        self._unpacker = Unpacker(self.lane)
        _lifetime.register(self)

    def can_go_on(self) -> bool:
        """Whether it may serve another epoch."""
        return not self.stopped

    def front(self) -> tuple[int, Any]:
        """Waits for the oldest ticket, and rebuilds its batch, or a Signal, without popping it."""
        try:
            ticket, note = self._front()
            if isinstance(note, Signal):
                return ticket, note
            arrays = self._unpacker.receive(ticket, note)
        except _native.Closed:
            raise Ended from None
        if note.route.bytes > self._largest and self._most:
            self._deepen(note.route.bytes)
        try:
            batch = note.build(arrays)
        except Exception as error:  # which would come again
            return ticket, Signal("error", not_an_ending(self.delivery.operation, error))
        if note.remarks or self.delivery.placement.warning:
            self.pass_on(ticket, note.remarks)
        return ticket, batch

    def pop(self, ticket: int) -> None:
        self.lane.pop(ticket)
        if self._unpacker.looks_ahead:
            self._unpacker.look_ahead(self._peek)

    def discard(self, ticket: int) -> None:
        """Pops a Signal."""
        self.lane.discard(ticket)

    def _front(self) -> tuple[int, Note | Signal]:
        raise NotImplementedError

    def _peek(self, ticket: int) -> Note | Signal | None:
        """The note of the front ticket, which has arrived. Changes nothing."""
        raise NotImplementedError

    def _deepen(self, size: int) -> None:
        self._set_depth(self._depth_for(size))
        self._largest = size

    def _depth_for(self, size: int) -> int:
        return max(self.usual_depth, min(self._most, SMALL_BATCHES_BYTES // (size + 1)))

    def _set_depth(self, depth: int) -> None:
        self.depth = self.delivery.depth_in_use = depth
        self.lane.set_depth(depth)

    def pass_on(self, ticket: int, remarks: Sequence[Remark]) -> None:
        """Once for a ticket, even if warnings are errors and it is asked for again."""
        delivery, texts = self.delivery, []
        for kind, text in remarks if ticket != self._remarked else ():
            if kind == "skip":
                delivery.skipped += 1
                if delivery.skipped == MOST_SKIP_WARNINGS:
                    texts.append(f'{text}\nLater ones are only counted, in stats()["skipped"].')
                elif delivery.skipped < MOST_SKIP_WARNINGS:
                    texts.append(text)
            elif text not in delivery.warned:
                delivery.warned.add(text)
                texts.append(text)
        self._remarked = ticket
        for text in texts:
            warn(text)
        delivery.placement.issue_warning(7)

    def stop(self) -> None:
        self.stopped = True
        self.lane.close()
        self._unpacker.drop()

    def join(self, timeout: float) -> bool:
        return _lifetime.join_all((reader.join for reader in self._readers), timeout)

    def interrupt(self) -> None:
        for reader in self._readers:
            reader.interrupt()

    def disown(self) -> None:
        self._readers = ()


def count_threads(delivery: Delivery, workers: int) -> int:
    """`prefetch` gives a thread to a loader that has none, and depth 0 takes all away."""
    return 0 if delivery.depth == 0 else workers or int(delivery.reads_ahead)
