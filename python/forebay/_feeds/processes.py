"""Batches made by worker processes, which may outlast the feed."""

import time
from typing import Any

from .. import _native
from .._batch import Note, Signal
from .._delivery import Delivery
from .._workers.processes import Processes
from .._workers.shipping import Dock
from . import Ended, Feed

CHECK_PERIOD_S = 0.25  # a death usually shows at once, unless something else holds the socket


class WorkerTimeout(TimeoutError):  # noqa: N818
    """No worker answered in time. Any other TimeoutError is a signal handler's."""


class ProcessFeed(Feed):
    """A worker's death gives the Signal "lost", for no ticket in particular.

    With `timeout`, it raises WorkerTimeout once no worker has answered for that long.
    """

    def __init__(
        self,
        delivery: Delivery,
        processes: Processes,
        depth: int | None = None,
        in_order: bool = True,
        timeout: float | None = None,
    ) -> None:
        super().__init__(delivery, processes.count, depth)
        self.processes, self.crew, self.timeout = processes, processes.crew, timeout
        self._dock = Dock(delivery.placement)
        self.crew.attach(self.lane, in_order)

    def _front(self) -> tuple[int, Note | Signal]:
        ticket = self.await_front(self.lane, self.timeout)
        if ticket is not None:
            note = self._dock.read(self.lane)
            if isinstance(note, Note) or note.kind != "lost":
                return ticket, note
        return -1, self.mourn()

    def _peek(self, ticket: int) -> Note | Signal:
        return self._dock.read(self.lane)

    def await_front(self, lane: _native.Lane, timeout: float | None) -> Any:
        """The front ticket of a lane that depends on the workers, or None if one has gone."""
        crew = self.crew
        if crew.lost() is None and lane.has_front():
            return lane.front()
        answers, since = crew.answers(), time.monotonic()
        while crew.lost() is None:
            if _native.wait_for_front(lane, min(CHECK_PERIOD_S, timeout or CHECK_PERIOD_S)):
                return lane.front()
            if self.processes.dismissed or self.processes.death():
                break
            if answers != crew.answers():
                answers, since = crew.answers(), time.monotonic()
            elif timeout and time.monotonic() - since >= timeout:
                raise WorkerTimeout
        return None

    def mourn(self) -> Signal:
        death = None if self.stopped or self.processes.dismissed else self.processes.death()
        if death is None:
            raise Ended
        return Signal("lost", death)
