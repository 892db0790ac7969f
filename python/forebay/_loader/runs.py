"""A run is a `Loader`'s feed from one position on. Its tickets go on from epoch to epoch."""

import pickle
from collections.abc import Callable
from typing import Any

from .. import _native
from .._base import lifetime
from .._pipeline.context import PipelineContext
from .._pipeline.executor import Ended, Feed
from .._pipeline.iterator import Receiver
from .._pipeline.native import NativeFeed, NativeSource
from .._pipeline.processes import ProcessFeed
from .._pipeline.threads import ThreadFeed
from .._pipeline.workers.processes import WorkerProcesses
from .._sampling.order import Order, Position
from .._sources.images.feed import ImageFeed
from .._sources.images.source import ImageSource
from .._transfer.batch import BatchError
from .reader import EmptyBatch, LocalMakers, Recipe

# With on_error="skip", so many failures in a row are no accident.
MAX_EMPTY_BATCHES = 4
MAX_FAILED_SAMPLES = 1000


class Run(Receiver):
    def __init__(
        self,
        feed: Feed,
        order: Order,
        start: Position,
        schedule: _native.KeyedSampler,
        set_epoch: Callable[[int], object] | None = None,
    ) -> None:
        super().__init__(feed.lane)
        self.feed, self.order, self.epoch = feed, order, start.epoch
        self.end = 0  # the first ticket past this epoch
        self.broken = False  # its workers are gone, and a new run can go on from its position
        self._schedule, self._set_epoch = schedule, set_epoch
        self._empty = range(0)  # the latest tickets in a row whose every sample was skipped
        lifetime.register(self)

    @staticmethod
    def natively(
        context: PipelineContext, order: Order, start: Position, source: NativeSource, workers: int
    ) -> "Run":
        schedule = order.schedule(start)
        feed = NativeFeed(context, workers, source, schedule, schedule.count)
        return Run(feed, order, start, schedule)

    @staticmethod
    def of_images(
        context: PipelineContext,
        order: Order,
        start: Position,
        source: ImageSource,
        workers: int,
        skips: bool,
    ) -> "Run":
        schedule = order.schedule(start)
        feed = ImageFeed(context, workers, source, schedule, order.batch_size, skips)
        return Run(feed, order, start, schedule)

    @staticmethod
    def in_threads(
        context: PipelineContext, order: Order, start: Position, recipe: Recipe, workers: int
    ) -> "Run":
        schedule = order.schedule(start)
        makers = LocalMakers(recipe, schedule, context)
        feed = ThreadFeed(context, workers, makers.equip, makers.dismiss, shuffles_first=False)
        return Run(feed, order, start, schedule, getattr(recipe.dataset, "set_epoch", None))

    @staticmethod
    def in_processes(
        context: PipelineContext, order: Order, start: Position, processes: WorkerProcesses
    ) -> "Run":
        feed = ProcessFeed(context, processes)
        feed.lane.set_limit(0)
        feed.pool.brief(pickle.dumps((order, start)))
        return _ProcessRun(feed, order, start, order.schedule(start))

    def open(self, epoch: int, reads_on: bool) -> None:
        if self._set_epoch:  # all threads share the dataset, and so its epoch
            self._set_epoch(epoch)
            reads_on = False
        end = self._schedule.start_of(epoch + 1)
        self.epoch, self.end = epoch, end
        self._lane.set_limit(self._schedule.start_of(epoch + 2) if reads_on else end)

    def position(self) -> Position:
        return Position(self.epoch, self._schedule.offset_at(self.epoch, self.delivered()))

    def stop(self) -> None:
        if self._closed_at is None:
            self.feed.stopped = True
            self._close_lane()
        self.feed.stop()

    def join(self, timeout: float) -> bool:
        return True  # the feed answers for its threads

    def interrupt(self) -> None:
        pass

    def disown(self) -> None:
        self._forget_parent()

    def _build(self) -> tuple[int, Any]:
        feed = self.feed
        while True:
            if self._lane.popped() >= self.end or feed.stopped:
                raise Ended if feed.stopped else StopIteration
            built = self._front()
            if type(built[1]) is not BatchError:
                return built
            self._heed(*built)

    def _front(self) -> tuple[int, Any]:
        return self.feed.front()

    def _heed(self, ticket: int, signal: BatchError) -> None:
        """Raises its error, unless it is for a batch that may be left out."""
        cause = signal.error.__cause__ if signal.error else None
        if isinstance(cause, EmptyBatch) and self._may_leave_out(ticket):
            self.feed.pass_on(ticket, cause.warnings())
            self.feed.discard(ticket)
            return
        if signal.error and isinstance(cause, EmptyBatch):
            signal.error.__cause__ = cause.__cause__
        self.feed.discard(ticket)
        raise signal.take()

    def _may_leave_out(self, ticket: int) -> bool:
        first = self._empty.start if ticket in (self._empty.stop - 1, self._empty.stop) else ticket
        self._empty = range(first, ticket + 1)
        count = len(self._empty)
        is_whole_epoch = ticket + 1 == self.end and count >= self.order.batches(Position(0, 0))
        is_long = count >= MAX_EMPTY_BATCHES and count * self.order.batch_size >= MAX_FAILED_SAMPLES
        return not (self.order.is_in_step or is_whole_epoch or is_long)

    def _pop(self, ticket: int) -> None:
        self.feed.pop(ticket)


class _ProcessRun(Run):
    """A batch depends on its position alone, so workers can be ended at no loss."""

    feed: ProcessFeed

    def open(self, epoch: int, reads_on: bool) -> None:
        super().open(epoch, reads_on)
        if self.feed.reads_ahead:
            self.feed.pool.fill(1)

    def _front(self) -> tuple[int, Any]:
        feed, lane = self.feed, self._lane
        waits = not lane.has_front()
        try:
            if waits:
                feed.pool.fill(1)
            return feed.front()
        except KeyboardInterrupt:
            if waits and not lane.has_front():  # perhaps for a sample that will never come
                self._break()
            raise

    def _heed(self, ticket: int, signal: BatchError) -> None:
        if signal.kind == "lost":
            self._break()
            raise signal.take()
        super()._heed(ticket, signal)

    def _pop(self, ticket: int) -> None:
        feed = self.feed
        feed.pop(ticket)
        if feed.reads_ahead:  # small batches' tickets go out several at a time
            spare = feed.depth - feed.usual_depth if feed.context.depth is None else 0
            feed.pool.fill(spare // 2 or 1)

    def _break(self) -> None:
        self.broken = not self.feed.stopped
        self.stop()
        self.feed.processes.dismiss(0)
