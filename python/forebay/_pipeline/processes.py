"""Batches made by worker processes, which may outlast the feed."""

import time
from typing import Any

from .. import _native
from .._transfer.batch import BatchError, BatchSpec
from .._transfer.serialize import Deserializer
from .context import PipelineContext
from .executor import Ended, Feed
from .workers.processes import WorkerProcesses

CHECK_PERIOD_S = 0.25  # a death usually shows at once, unless something else holds the socket


class WorkerTimeout(TimeoutError):  # noqa: N818
    """No worker answered in time. Any other TimeoutError is a signal handler's."""


class ProcessFeed(Feed):
    """A worker's death gives the Signal "lost", for no ticket in particular.

    With `timeout`, it raises WorkerTimeout once no worker has answered for that long.
    """

    def __init__(
        self,
        context: PipelineContext,
        processes: WorkerProcesses,
        depth: int | None = None,
        in_order: bool = True,
        timeout: float | None = None,
    ) -> None:
        super().__init__(context, processes.count, depth)
        self.processes, self.pool, self.timeout = processes, processes.pool, timeout
        self._dock = Deserializer(context.placement)
        self.pool.attach(self.lane, in_order)

    def _front(self) -> tuple[int, BatchSpec | BatchError]:
        ticket = self.await_front(self.lane, self.timeout)
        if ticket is not None:
            spec = self._dock.read(self.lane)
            if isinstance(spec, BatchSpec) or spec.kind != "lost":
                return ticket, spec
        return -1, self.mourn()

    def _peek(self, ticket: int) -> BatchSpec | BatchError:
        return self._dock.read(self.lane)

    def await_front(self, lane: _native.Lane, timeout: float | None) -> Any:
        """The front ticket of a lane that depends on the workers, or None if one has gone."""
        pool = self.pool
        if pool.lost() is None and lane.has_front():
            return lane.front()
        answers, since = pool.answers(), time.monotonic()
        while pool.lost() is None:
            if _native.wait_for_front(lane, min(CHECK_PERIOD_S, timeout or CHECK_PERIOD_S)):
                return lane.front()
            if self.processes.dismissed or self.processes.death():
                break
            if answers != pool.answers():
                answers, since = pool.answers(), time.monotonic()
            elif timeout and time.monotonic() - since >= timeout:
                raise WorkerTimeout
        return None

    def mourn(self) -> BatchError:
        death = None if self.stopped or self.processes.dismissed else self.processes.death()
        if death is None:
            raise Ended
        return BatchError("lost", death)
