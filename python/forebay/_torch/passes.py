"""One pass over the data: hands out the sampler's batches as torch does, and takes the results."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._batch import Signal
from .._feeds import Ended
from .._receiver import Receiver, closed_error
from . import OPERATION
from .epoch import Epoch
from .pinning import Pinner, pinned
from .sampling import END
from .staff import Staff


class Overdue(Exception):  # noqa: N818
    """No worker has answered within the timeout."""


@dataclass(frozen=True)
class Position:
    """How far a pass has come. `owed` are the tasks before `unsent` that are not delivered."""

    epoch: Epoch
    owed: list[int]
    unsent: int
    exhausted: bool

    def state(self) -> dict[str, Any]:
        return self.epoch.state(self.owed, self.unsent, self.exhausted)


class Pass(Receiver):
    """Every step may be repeated, so Ctrl-C between any two of them loses nothing.

    `window` tasks are kept outstanding; with 0, each is asked for inside `next()`. A task for an
    iterable dataset is `per_batch`. `pinning` is the counters for that stage, if there is one.
    A batch that failed is taken like any other, as a Signal, so that its error is not lost either.
    """

    def __init__(
        self,
        staff: Staff,
        epoch: Epoch,
        window: int,
        in_order: bool,
        per_batch: int | None,
        pinning: _native.Counters | None,
    ) -> None:
        self.staff, self.epoch = staff, epoch
        self.exhausted = self.stopped = False
        self.failure: str | None = None  # a worker has died
        self._window, self._in_order, self._per_batch = window, in_order, per_batch
        self._pinner = Pinner(staff.feed, window, pinning) if pinning and window else None
        self._pins_here = pinning is not None and not window
        self._feed = self._pinner or staff.feed
        super().__init__(self._feed.lane)
        self._sent = 0
        self._turn = 0
        self._active = list(range(staff.count))  # an iterable's workers leave as they run out
        self._owed: dict[int, int] = {}  # out of order: each undelivered task's worker
        self._settling: tuple[int, int] | None = None  # the front ticket, and its task
        self._failed = -1  # the latest ticket that held an error

    def top_up(self) -> None:
        self._send(self._lane.popped() + self._window)

    def _send(self, limit: int) -> None:
        staff = self.staff
        while self._sent < limit and self._active:
            number = self._sent
            task = self.epoch.task(number) if self._per_batch is None else self._per_batch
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

    def _build(self) -> tuple[int, Any]:
        while True:
            if self.exhausted:
                raise StopIteration
            if self.stopped:
                raise RuntimeError(self.failure) if self.failure else closed_error(OPERATION)
            popped = self._lane.popped()
            if self._sent <= popped:
                self._send(popped + max(self._window, 1))
                if self._sent <= popped:
                    self.exhausted = not self.stopped  # by another thread, just now
                    continue
            try:
                ticket, item = self._feed.front()
            except Ended:
                self.stop()
                continue
            except TimeoutError:  # a sample's own comes as a Signal
                raise Overdue from None
            if type(item) is not Signal:
                made, item = item, self.staff.finish(ticket, item)
                unpinned = self._pins_here or (item is not made and self._pinner)
                if unpinned and type(item) is not Signal:
                    item = pinned(item)
            if type(item) is Signal:
                if item.kind != "error":
                    self._heed(ticket, item)
                    continue
                self._failed = ticket
            if not self._in_order:
                self._note_origin(ticket)
            return ticket, item

    def _heed(self, ticket: int, signal: Signal) -> None:
        if signal.kind == "lost":
            self.failure = f"{signal.error}{self.staff.deaths()}"
            self.stop()
            return
        origin = self._note_origin(ticket)
        self._active = [worker for worker in self._active if worker != origin]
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
        if self._window and not self.stopped:
            self._send(ticket + 1 + self._window)

    def state(self) -> dict[str, Any]:
        return self.position().state()

    def position(self) -> Position:
        delivered = self.delivered()
        if self._in_order:
            return Position(self.epoch, [], delivered, self.exhausted)
        owed = set(self._owed)
        if self._settling:
            ticket, task = self._settling
            owed = owed | {task} if ticket >= delivered else owed - {task}
        sent = sorted(task for task in owed if 0 <= task < self._sent)
        return Position(self.epoch, sent, self._sent, self.exhausted)

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = self.staff.feed.stopped = True
            self._close_lane()
        self._feed.stop()
        self.epoch.end()
