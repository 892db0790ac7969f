"""One pass over the data: hands out the sampler's batches as torch does, and takes the results."""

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


class Pass(Receiver):
    """Every step may be repeated, so Ctrl-C between any two of them loses nothing.

    `window` tasks are kept outstanding; with 0, each is asked for inside `next()`. A task for an
    iterable dataset is `per_batch`. `pinning` is the counters for that stage, if there is one.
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
            staff.send(number, worker, task)
            if not self._in_order:
                self._owed[number] = worker
            self._sent, self._turn = number + 1, worker + 1

    def _choose_worker(self) -> int:
        count, active = self.staff.count, self._active
        if self._in_order and len(active) == count:
            return self._turn % count
        in_turn = sorted(active, key=lambda worker: (worker - self._turn) % count)
        if self._in_order:
            return in_turn[0]
        owing, share = list(self._owed.values()), self._window // len(active)
        return next((w for w in in_turn if owing.count(w) < share), min(in_turn, key=owing.count))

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
                    self.exhausted = True
                    raise StopIteration
            try:
                ticket, item = self._feed.front()
            except Ended:
                self.stop()
                continue
            except TimeoutError:  # a sample's own comes as a Signal
                raise Overdue from None
            if type(item) is not Signal:
                item = self.staff.finish(ticket, item)
            if self._pins_here and type(item) is not Signal:
                item = pinned(item)
            if type(item) is Signal:
                self._heed(ticket, item)
                continue
            if not self._in_order:
                self._note_origin(ticket)
            return ticket, item

    def _heed(self, ticket: int, signal: Signal) -> None:
        if signal.kind == "lost":
            self.failure = str(signal.error)
            self.stop()
            raise signal.take()
        origin = self._note_origin(ticket)
        if signal.kind == "end":
            self._active = [worker for worker in self._active if worker != origin]
        self._feed.discard(ticket)
        self._settle(ticket)
        if signal.kind == "error":
            raise signal.take()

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
        self._feed.pop(ticket)
        self._settle(ticket)

    def _settle(self, ticket: int) -> None:
        if self._settling:
            self._owed.pop(self._settling[1], None)
        self.staff.forget(ticket)
        if self._window and not self.stopped:
            self._send(ticket + 1 + self._window)

    def state(self) -> dict[str, Any]:
        delivered = self.delivered()
        if self._in_order:
            return self.epoch.state((), delivered, self.exhausted)
        owed = set(self._owed)
        if self._settling:
            ticket, task = self._settling
            owed = owed | {task} if ticket >= delivered else owed - {task}
        return self.epoch.state(sorted(owed - {-1}), self._sent, self.exhausted)

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = self.staff.feed.stopped = True
            self._close_lane()
        self._feed.stop()
        self.epoch.end()
