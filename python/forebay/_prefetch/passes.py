"""A prefetcher's passes: how one ends, and how the next takes over without losing a batch."""

import contextlib
import copy
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sized
from typing import Any

from .._base import events, lifetime
from .._base.errors import closed_error
from .._base.warning import warn
from .._pipeline.context import DirectLoader, PipelineContext
from .._pipeline.executor import Executor
from .._pipeline.iterator import BatchIterator
from .._sampling.sampler import Sampler
from .._tree.types import Nest
from . import OPERATION, rewinding
from .reading import Reading
from .rewinding import Outcome
from .unread import Unread, stream_of

# How many batches the last pass over each source had read and not delivered.
_left_by_source: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()
# Unlike a WeakSet, it can be copied while other threads add to it.
_readings: "set[weakref.ref[Reading]]" = set()


class Passes:
    """A prefetcher's state. No thread refers to it, so dropping it can end the current pass.

    With a `loader`, the source is that loader, which delivers the batches itself.
    """

    def __init__(self, source: Any, context: PipelineContext, loader: DirectLoader | None) -> None:
        self.source, self.context, self.loader = source, context, loader
        self._latest: Reading | None = None
        self._closed = self._has_warned = False
        self._lock = threading.RLock()
        self._held: Iterator[object] | None = None  # what a bare next(), or a later loop, continues

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.source = None  # first, so that the pass can tell whether anyone else has it
            self._held = None

    def current(self) -> Iterator[Nest]:
        """The pass that a bare `next()` reads, which starts if there is none."""
        if (held := self._held) is None:
            self.context.counters.read()  # raises in a forked child
            with self._lock:
                held = self._held = self._held or self.iterate()
        return held

    def iterate(self) -> Iterator[Nest]:
        if self.loader:  # which reports the start itself
            return self._iterate()
        return events.start_pass(self.context.subject, self.context.describe, self._iterate)

    def _iterate(self) -> Iterator[Nest]:
        self.context.counters.read()  # a forked child must not touch the source
        with self._lock:
            if self._closed:
                raise closed_error(OPERATION)
            if self.loader:
                self._held = None
                return self.loader.iterate(self.context)
            source, latest, held = self.source, self._latest, self._held
            is_iterator = isinstance(source, Iterator)
            goes_on = is_iterator and latest and not latest.has_ended
            if held and goes_on and rewinding.leaves_itself_alone(source):
                return held
            del held
            self._end_and_join("a newer iter()")
            iterator = iter(source if is_iterable(source) else source())
            reading = self._latest = Reading(
                self.context, source, iterator, self._take_over(iterator)
            )
            _readings.add(weakref.ref(reading, _readings.discard))
            batches = PassIterator(reading, source)
            if is_iterator:
                self._held = batches
            self._spare_a_queue(reading, iterator)
            if self._closed:  # by another thread, meanwhile
                reading.stop()
            reading.executor.start()
            return batches

    def _spare_a_queue(self, reading: Reading, iterator: Iterator[object]) -> None:
        queue, auto = stream_of(iterator), reading.executor.auto
        is_there = getattr(queue, "device", None) == self.context.placement.device
        if auto and queue is not iterator and is_there:
            auto.held_because = "the queue has its batches on the device already"

    def _end_and_join(self, reason: str) -> None:
        """Ends our pass, and waits until no ended pass, of any pipeline, is inside the source."""
        if latest := self._latest:
            latest.sampler.ended_by = reason
            _end(latest, self.source)
        self._held = None
        for other in filter(None, (each() for each in _readings.copy())):
            if other.has_ended and other.source is self.source and not other.is_awaited_later:
                while not other.executor.join(0.05):
                    if self._closed:
                        raise closed_error(OPERATION)

    def _take_over(self, iterator: Iterator[object]) -> Unread | None:
        """What earlier passes read from this iterator, if it has not gone back since."""
        unread, outcome = Unread.of(stream_of(iterator)), Outcome.UNKNOWN
        left = self._latest.count_unread() if self._latest else 0
        with contextlib.suppress(TypeError):  # it has no hash, or allows no weak reference
            left = _left_by_source.pop(self.source, left)
        if unread and unread.passes:
            last, outcome = unread.passes[0], self._judge(iterator, unread)
            if outcome is Outcome.CONTINUED:
                if last.guard:
                    last.guard.put_back(last.executor.delivered())
                return unread
            left = sum(each.count_unread() for each in unread.passes)
            unread.drop()
        if left and outcome is not Outcome.REWOUND and not rewinding.always_restarts(self.source):
            self._say_dropped(left)
        return None

    def _judge(self, iterator: Iterator[object], unread: Unread) -> Outcome:
        if rewinding.is_one_way(iterator):
            return Outcome.CONTINUED
        start, stop = unread.start, unread.passes[0].stop_marks
        now = rewinding.marks_of(self.source, iterator)
        outcome = rewinding.judge(start, stop, now)
        # What only `iter()` changes, such as a count of loops, is no part of the position.
        unread.start = now | {path: start[path] for path in rewinding.differences(start, stop)}
        is_unseen = outcome is Outcome.UNKNOWN and iterator is self.source
        if is_unseen and rewinding.leaves_itself_alone(iterator):
            return Outcome.CONTINUED
        return outcome

    def _say_dropped(self, count: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{OPERATION}: the last loop was left early, and {count} "
                f"{'batch that was' if count == 1 else 'batches that were'} read ahead "
                "had to be dropped. That is right if the source starts again. If it goes on from "
                "where it was, use prefetch(iter(source)), which loses nothing."
            )

    def state(self, getter: str) -> object:
        """The source's state at the last delivered batch."""
        unread = Unread.of(self.source)
        passes = [self._latest] if self._latest else list(unread.passes if unread else ())
        snapshot = passes[0].snapshot() if passes else None
        if snapshot is None:
            return getattr(self.source, getter)()
        if isinstance(state := snapshot[getter], Exception):
            raise state
        return copy.deepcopy(state)

    def restore(self, setter: str, *args: object, **kwargs: object) -> object:
        """Ends the current pass, and restores the source for the next one."""
        self.context.counters.read()
        with self._lock:
            stream = self._latest.stream if self._latest else None
            self._end_and_join(f"{setter}()")
            for unread in filter(None, map(Unread.of, (stream, self.source))):
                unread.drop()
            with contextlib.suppress(TypeError):
                _left_by_source.pop(self.source, None)
            self._latest = None
            return getattr(self.source, setter)(*args, **kwargs)

    def close(self) -> None:
        self._closed = True
        source = self.source
        if isinstance(source, Iterator) and not hasattr(source, "__dict__"):
            # It has nothing to forward, and our reference would keep its unread batches.
            source = self.source = iter(())
        if self._latest is not None:
            _end(self._latest, source)
        if self.loader:
            self.loader.release(self.context)


class PassIterator(BatchIterator):
    """One pass of a prefetcher. Dropping it ends the pass."""

    def __init__(self, reading: Reading, source: Any) -> None:
        # An iterator must be free to go with the pass, unless it has a length to tell.
        is_kept = isinstance(source, Sized) or not isinstance(source, Iterator)
        self._reading, self._source = reading, source if is_kept else iter(())
        super().__init__(reading.executor, reading.sampler)

    def __len__(self) -> int:
        return length_of(self._source)

    @lifetime.unless_finalizing
    def close(self) -> None:
        _end(self._reading, self._source)

    _on_drop = close

    def _on_end(self) -> None:
        self._reading.stop()

    def _on_stop(self, executor: Executor, sampler: Sampler) -> None:
        if sampler.ended_by == "close()":
            raise closed_error(OPERATION)
        super()._on_stop(executor, sampler)

    def _forebay_stream(self) -> "PassIterator":
        return self


def _end(reading: Reading, source: Any) -> None:
    if reading.executor.is_inherited:
        return
    if reading.end() and (left := reading.count_unread()):
        with contextlib.suppress(TypeError):
            _left_by_source[source] = left


def length_of(source: Any) -> int:
    if not isinstance(source, Sized):
        raise TypeError(f"{OPERATION}: the source, a {type(source).__name__}, has no len().")
    return len(source)


def is_iterable(source: Any) -> bool:
    return hasattr(type(source), "__iter__") or hasattr(type(source), "__getitem__")
