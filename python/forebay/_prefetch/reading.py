"""One pass over a prefetched iterable."""

import itertools
import sys
from collections import deque
from collections.abc import Iterator, Sized

from .._base import ctrl_c
from .._pipeline.context import PipelineContext
from .._pipeline.executor import STOP_TIMEOUT_S
from .._pipeline.iterator import BatchIterator
from .._pipeline.threads import ThreadExecutor
from .._sampling.sampler import Sampler
from .._sources.iterable import IterableReader, steps_of
from .._sources.saved_state import Snapshot, SourceStates, getters_of
from .rewinding import PositionMarks, is_one_way, marks_of
from .unread import Resumed, Unread, drop_abandoned, passes_before, stream_of

_numbers = itertools.count()


class Reading:
    """Reads `iterator`, which `source` gave, after any batches of it that are still `unread`."""

    def __init__(
        self,
        context: PipelineContext,
        source: object,
        iterator: Iterator[object],
        unread: Unread | None,
    ) -> None:
        self.number = next(_numbers)
        self.source: object = source  # until the thread has left it
        self.stream: object = stream_of(iterator)  # until the pass has ended
        self._is_one_way = is_one_way(iterator)
        self._will_come_again = iterator is source or hasattr(type(iterator), "_forebay_stream")
        self._iterator: object = iterator
        self._start_marks = unread.start if unread else self._marks()
        self.stop_marks: PositionMarks = {}
        self._earlier = unread.passes if unread else deque()
        self.sampler = Sampler()
        self._states = None
        if context.depth != 0 and getters_of(source):
            self._states = SourceStates(
                source, self._earlier_snapshot, self._delivered, self._hold_for_state
            )
        batches = steps_of(iterator)
        if unread:
            batches = Resumed(self.number, unread, batches)
        reader = IterableReader(batches, context.new_packer(), self._states, self._let_source_go)
        self._reader = reader
        runs_code = type(source) not in (list, tuple)
        is_guarded = context.depth is None and runs_code
        self.guard = context.new_guard(isinstance(source, Sized)) if is_guarded else None
        self.executor = ThreadExecutor(
            context, 0, lambda _: reader, self.sampler, lambda: self.guard, None
        )
        self.executor.allow(sys.maxsize)
        self._unread: BatchIterator | None = None  # once it has been set aside

    def _marks(self) -> PositionMarks:
        return {} if self._is_one_way else marks_of(self.source, self._iterator)

    def _let_source_go(self) -> None:
        self.stop_marks = self._marks()
        self.source = self._iterator = None

    # The source's state

    def snapshot(self) -> Snapshot | None:
        """The state just after the last delivered batch was made. None if the source still has."""
        is_known = self._states is not None and not self.sampler.exhausted
        return self._states.at(self._delivered()) if self._states and is_known else None

    def _earlier_snapshot(self) -> Snapshot | None:
        earlier = passes_before(self.number, self._earlier)
        return next(filter(None, (each.snapshot() for each in earlier)), None)

    def _delivered(self) -> int:
        return self.executor.delivered()

    def _hold_for_state(self) -> bool:
        if auto := self.executor.auto:
            auto.held_because = "saving the source's state takes longer than making a batch"
        return auto is not None

    # The end

    @property
    def has_ended(self) -> bool:
        return self.sampler.exhausted or self.executor.stopped or self._unread is not None

    @property
    def source_has_ended(self) -> bool:
        return self._reader.has_ended

    @property
    def is_awaited_later(self) -> bool:
        """Whether the next pass over the source will wait for this one's batches by itself."""
        return self._unread is not None and self._is_one_way and self._will_come_again

    def count_unread(self) -> int:
        return max(0, self._reader.made - self._delivered())

    def take(self) -> object:
        """For a later pass: the next batch that this one had read."""
        assert self._unread is not None
        return self._unread.__next__()

    def end(self) -> bool:
        """Ends the thread, and keeps what it has read for as long as the iterator lives.

        False if it had ended, or the source is still in the middle of a batch.
        """
        was_running = not self.has_ended
        unread = None
        if was_running:
            with ctrl_c.deferred():  # or it could count as ended, with its thread still waiting
                unread = self._keep_unread()
        if self._unread is None:
            self.stop()
        if not (self.executor.join(STOP_TIMEOUT_S) and was_running):
            return False
        if self.guard:
            self.guard.take_back(self._delivered())
        if unread and not (self.count_unread() or self.source_has_ended):
            unread.remove(self)
        drop_abandoned()
        return True

    def _keep_unread(self) -> Unread | None:
        executor = self.executor
        is_whole = not executor.context.placement.shares  # or it would be split again
        # A consumer that is waiting can be woken only by closing the lane.
        if not (is_whole and executor.reads_ahead and executor.lock.acquire(blocking=False)):
            return None
        try:
            unread = Unread.of(self.stream) or Unread(self.stream)
            unread.start = self._start_marks
            unread.passes.appendleft(self)
            self._unread = _UnreadIterator(executor, Sampler())
            self.sampler.ended_by = self.sampler.ended_by or "close()"
            self._reader.cancel()
            self.stream = None
            executor.drain()
            return unread
        finally:
            executor.lock.release()

    def stop(self) -> None:
        self.stream = None
        self.executor.stop()
        if not self.executor.has_started:
            self._reader.close()


class _UnreadIterator(BatchIterator):
    def _on_drop(self) -> None:
        """Its executor is stopped when the iterator that it read has gone."""
