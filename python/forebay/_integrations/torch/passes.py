"""One pass over the data: hands out the sampler's batches as torch does, and takes the results."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch.profiler import record_function

from ... import _native
from ..._base.errors import closed_error
from ..._frameworks.torch_private import profiler, range_name
from ..._pipeline.executor import Ended
from ..._pipeline.iterator import Receiver
from ..._transfer.batch import BatchError
from . import OPERATION
from .epoch import Epoch
from .formats import Saved
from .pinning import Pinner, pinned
from .sampling import END
from .staff import Staff
from .stream import StreamEpoch


class Stale(Exception):  # noqa: N818
    """The dataset has changed so that the rest of the epoch needs another pass."""


@dataclass(frozen=True)
class Position:
    """How far a pass has come. `owed` are the tasks before `unsent` that are not delivered."""

    epoch: Epoch | StreamEpoch
    owed: list[int]
    unsent: int
    exhausted: bool

    def state(self) -> Saved:
        return self.epoch.state(self.owed, self.unsent, self.exhausted)


class Pass(Receiver):
    """Every step may be repeated, so Ctrl-C between any two of them loses nothing.

    `window` tasks are kept outstanding, for workers. With 0, the feed's depth says how many, and
    may be 0 too: each is then asked for inside `next()`. `pinning` is that stage's counters.
    A batch that failed is taken like any other, as a Signal, so that its error is not lost either.
    """

    def __init__(
        self,
        staff: Staff,
        epoch: Epoch | StreamEpoch,
        window: int,
        in_order: bool,
        pinning: _native.Counters | None,
    ) -> None:
        self.staff, self.epoch = staff, epoch
        self.exhausted = self.stopped = False
        self.failure: str | None = None  # a worker has died
        self._window, self._in_order = window, in_order
        self._follows_depth = not window and staff.feed.reads_ahead
        self._stream = epoch if isinstance(epoch, StreamEpoch) else None
        depth = window or staff.feed.depth * staff.feed.reads_ahead
        self._pinner = Pinner(staff.feed, depth, pinning) if pinning and depth else None
        self._pins_here = pinning is not None and not depth
        self._feed = self._pinner or staff.feed
        super().__init__(self._feed.lane)
        self._sent = 0
        self._turn = 0
        self._active = list(range(staff.count))  # an iterable's workers leave as they run out
        self._owed: dict[int, int] = {}  # out of order: each undelivered task's worker
        self._settling: tuple[int, int] | None = None  # the front ticket, and its task
        self._failed = -1  # the latest ticket that held an error
        self._ends: set[int] = set()  # the tickets that found an iterable at its end
        self._is_stale = self._is_replaced = False

    def top_up(self) -> None:
        self._send(self._lane.popped() + self._ahead())

    def has_more(self) -> bool:
        """Waits for the next batch, and leaves it there."""
        try:
            with self._lock:
                self._build()
        except StopIteration:
            return False
        return True

    def _ahead(self) -> int:
        if self._follows_depth and self.epoch.may_draw_ahead:
            return self.staff.feed.depth
        return self._window

    def _send(self, limit: int) -> None:
        staff = self.staff
        if staff.is_stale and (self._is_stale or staff.is_stale()):
            self._is_stale = True
            return
        while self._sent < limit and self._active:
            number = self._sent
            task = self.epoch.task(number)
            if task is END:
                return
            worker = self._choose_worker() if staff.count > 1 else 0
            if not self._in_order:  # if this is a repeat, the first choice may have been sent
                worker = self._owed.setdefault(number, worker)
            staff.send(number, worker, task)
            self._sent, self._turn = number + 1, worker + 1

    def _choose_worker(self) -> int:
        count, active = self.staff.count, self._active
        if self._in_order and len(active) == count:
            return self._turn % count
        in_turn = sorted(active, key=lambda worker: (worker - self._turn) % count)
        if self._in_order:
            return in_turn[0]
        owing, share = Counter(self._owed.values()), self._window // len(active)
        return next((w for w in in_turn if owing[w] < share), min(in_turn, key=owing.__getitem__))

    def _build(self, is_marked: bool = False) -> tuple[int, Any]:
        if profiler._is_profiler_enabled and not is_marked:
            with record_function(range_name(self._window > 0)):
                return self._build(True)
        while True:
            if self.exhausted:
                raise StopIteration
            if self.stopped:
                if self._is_replaced:
                    raise Stale
                raise RuntimeError(self.failure) if self.failure else closed_error(OPERATION)
            popped = self._lane.popped()
            if self._sent <= popped:
                if self._follows_depth:
                    self.staff.before_wait()
                self._send(popped + (self._window or 1))
                if self._sent <= popped:
                    if self._is_stale:
                        raise Stale
                    self.exhausted = not self.stopped  # by another thread, just now
                    continue
            try:
                ticket, item = self._feed.front()
            except Ended:
                self.stop()
                continue
            if type(item) is not BatchError:
                made, item = item, self.staff.finish(ticket, item)
                unpinned = self._pins_here or (item is not made and self._pinner)
                if unpinned and type(item) is not BatchError:
                    item = pinned(item)
            if type(item) is BatchError:
                if item.kind != "error":
                    self._heed(ticket, item)
                    continue
                self._failed = ticket
            if self._stream:
                self._stream.note_batch(None if type(item) is BatchError else item)
            if not self._in_order:
                self._note_origin(ticket)
            return ticket, item

    def _heed(self, ticket: int, signal: BatchError) -> None:
        if signal.kind == "lost":
            self.failure = f"{signal.error}{self.staff.deaths()}"
            self.stop()
            return
        origin = self._note_origin(ticket)
        self._active = [worker for worker in self._active if worker != origin]
        self._ends.add(ticket)
        self._feed.discard(ticket)
        self._settle(ticket)

    def _note_origin(self, ticket: int) -> int:
        origin = self._pinner.origin(ticket) if self._pinner else self._lane.origin()
        if not self._in_order and (self._settling is None or self._settling[0] != ticket):
            if self._settling:
                self._owed.pop(self._settling[1], None)
            # Each worker answers its tasks in order.
            tasks = (task for task, worker in self._owed.items() if worker == origin)
            self._settling = ticket, next(tasks, -1)
        return origin

    def _pop(self, ticket: int) -> None:
        if ticket == self._failed:
            self._feed.discard(ticket)
        else:
            self._feed.pop(ticket)
        self._settle(ticket)

    def _settle(self, ticket: int) -> None:
        if self._settling:
            self._owed.pop(self._settling[1], None)
        self.staff.forget(ticket)
        if (self._window or self._follows_depth) and not self.stopped:
            self._send(ticket + 1 + self._ahead())

    def state(self) -> Saved:
        return self.position().state()

    def position(self) -> Position:
        delivered = self.delivered()
        if self._in_order or self._stream:
            delivered -= sum(ticket < delivered for ticket in list(self._ends))
            return Position(self.epoch, [], delivered, self.exhausted)
        owed = set(self._owed)
        if self._settling:
            ticket, task = self._settling
            owed = owed | {task} if ticket >= delivered else owed - {task}
        sent = sorted(task for task in owed if 0 <= task < self._sent)
        return Position(self.epoch, sent, self._sent, self.exhausted)

    def give_way(self) -> bool:
        """Stops a stale pass, and leaves its epoch for another. False if it had stopped."""
        with self._lock:
            if self.stopped:
                return False
            assert isinstance(self.epoch, Epoch)
            self._is_replaced = True
            self.stop()
            self.epoch.renumber(self.delivered())
            return True

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = self.staff.feed.stopped = True
            self._close_lane()
        self._feed.stop()
        if not self._is_replaced:
            self.epoch.end()
