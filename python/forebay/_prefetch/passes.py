"""A prefetcher's passes: how one ends, and how the next takes over without losing a batch."""

import contextlib
import copy
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sized
from types import FunctionType, GeneratorType, MethodType
from typing import Any

from .. import _native
from .._base import lifetime
from .._base.errors import closed_error
from .._base.warning import warn
from .._pipeline.context import DirectLoader
from .._pipeline.depth_tuner import MAX_DEPTH, AutoDepth
from .._pipeline.random_guard import RandomGuard
from . import OPERATION, rewinding
from .reading import Pass, Shared
from .rewinding import Outcome
from .unread import Unread, drop_abandoned, stream_of

CLOSE_TIMEOUT_S = 0.5  # for the batch that the source is making. It may never come.

# How many batches the last pass over each source had read and not delivered.
_left_by_source: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()


class Passes:
    """A prefetcher's state. No thread refers to it, so dropping it can end the current pass."""

    def __init__(self, source: Any, shared: Shared, loader: DirectLoader | None) -> None:
        self.source, self.shared, self.loader = source, shared, loader
        self.latest: Pass | None = None
        self._closed = self._has_warned = False
        self._lock = threading.RLock()
        self._held: Iterator[Any] | None = None  # what a bare next(), or a later loop, continues

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.source = None  # first, so that the pass can tell whether anyone else has it
            self._held = None

    def current(self) -> Iterator[Any]:
        """The pass that a bare `next()` reads, which starts if there is none."""
        if (held := self._held) is None:
            self.shared.context.counters.read()  # raises in a forked child
            with self._lock:
                held = self._held = self._held or self.iterate()
        return held

    def iterate(self) -> Iterator[Any]:
        self.shared.context.counters.read()  # a forked child must not touch the source
        with self._lock:
            if self._closed:
                raise closed_error(OPERATION)
            if self.loader:
                self._held = None
                return self.loader.iterate(self.shared.context)
            source, latest = self.source, self.latest
            is_iterator = isinstance(source, Iterator)
            goes_on = is_iterator and self._held and latest and not _has_ended(latest)
            if goes_on and rewinding.leaves_itself_alone(source):
                assert self._held is not None
                return self._held
            self._settle()
            iterator = iter(source if is_iterable(source) else source())
            unread = self._take_over(iterator)
            self.latest = Pass(self.shared, source, iterator, unread, self._auto_depth(iterator))
            batches = PassIterator(self.latest, source)
            if is_iterator:
                self._held = batches
            if self._closed:  # by another thread, meanwhile
                self.latest.stop()
            self.latest.start()  # last, so that Ctrl-C cannot orphan what it reads
            return batches

    def _settle(self) -> None:
        """Ends our pass, and waits until no ended pass, of any pipeline, is inside the source."""
        if self.latest is not None:
            self.latest.superseded = True
            _end(self.latest, self.source)
        self._held = None
        if isinstance(self.source, Iterator) and rewinding.is_one_way(self.source):
            return  # its next pass reads what the last one has, and waits there
        for other in lifetime.running():
            if isinstance(other, Pass) and _has_ended(other) and other.source is self.source:
                is_kept = other.retired and hasattr(type(other.iterator), "_forebay_stream")
                while not (is_kept or other.join(0.05)):
                    if self._closed:
                        raise closed_error(OPERATION)

    def _take_over(self, iterator: Iterator[object]) -> Unread | None:
        """What earlier passes read from this iterator, if it has not gone back since."""
        unread, outcome = Unread.of(stream_of(iterator)), Outcome.UNKNOWN
        left = _count_left(self.latest)
        with contextlib.suppress(TypeError):  # it has no hash, or allows no weak reference
            left = _left_by_source.pop(self.source, left)
        if unread and unread.passes:
            last = unread.passes[0]
            outcome = self._judge(iterator, unread)
            if outcome is Outcome.CONTINUED:
                if last.auto and last.auto.guard:
                    last.auto.guard.put_back(last.delivered())
                return unread
            left = sum(map(_count_left, unread.passes))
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
        is_plain = outcome is Outcome.UNKNOWN and iterator is self.source
        return (
            Outcome.CONTINUED if is_plain and rewinding.leaves_itself_alone(iterator) else outcome
        )

    def _say_dropped(self, count: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{OPERATION}: the last loop was left early, and {count} "
                f"{'batch that was' if count == 1 else 'batches that were'} read ahead "
                "had to be dropped. That is right if the source starts again. If it goes on from "
                "where it was, use prefetch(iter(source)), which loses nothing."
            )

    def _auto_depth(self, iterator: Iterator[object]) -> AutoDepth | None:
        if self.shared.tuner is None:
            return None
        earlier = self.latest.auto if self.latest else None
        guard = None
        if type(self.source) not in (list, tuple):  # which run no code
            is_epoch = isinstance(self.source, Sized)
            guard = RandomGuard(OPERATION, earlier.guard if earlier else None, is_epoch)
        auto = AutoDepth(guard, self.shared.tuner, MAX_DEPTH)
        queue = stream_of(iterator)
        if queue is not iterator and getattr(queue, "device", 0) == self.device():
            auto.held_because = "the queue has its batches on the device already"
        return auto

    def device(self) -> object:
        return self.shared.context.placement.device

    def state(self, getter: str) -> object:
        """The source's state at the last delivered batch."""
        unread = Unread.of(self.source)
        passes = [self.latest] if self.latest else list(unread.passes if unread else ())
        snapshot = passes[0].snapshot() if passes else None
        if snapshot is None:
            return getattr(self.source, getter)()
        if isinstance(state := snapshot[getter], Exception):
            raise state
        return copy.deepcopy(state)

    def restore(self, setter: str, *args: object, **kwargs: object) -> object:
        """Ends the current pass, and restores the source for the next one."""
        self.shared.context.counters.read()
        with self._lock:
            stream = self.latest.stream if self.latest else None
            self._settle()
            for unread in filter(None, map(Unread.of, (stream, self.source))):
                unread.drop()
            with contextlib.suppress(TypeError):
                _left_by_source.pop(self.source, None)
            self.latest = None
            return getattr(self.source, setter)(*args, **kwargs)

    def close(self) -> None:
        self._closed = True
        source = self.source
        if isinstance(source, Iterator) and not hasattr(source, "__dict__"):
            # It has nothing to forward, and our reference would keep its unread batches.
            source = self.source = iter(())
        if self.latest is not None:
            _end(self.latest, source)
        if self.loader:
            self.loader.release(self.shared.context)


class PassIterator:
    """One pass, as the user holds it. Dropping it ends the pass."""

    __slots__ = ("__weakref__", "_pass", "_source")

    def __init__(self, running: Pass, source: object) -> None:
        # An iterator must be free to go with the pass, unless it is the one that has a length.
        self._source = (
            source if isinstance(source, Sized) or not isinstance(source, Iterator) else None
        )
        self._pass = running

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "_pass"):
            self.close()

    def __iter__(self) -> "PassIterator":
        return self

    def __len__(self) -> int:
        return length_of(iter(()) if self._source is None else self._source)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        running = self._pass
        try:
            if running.retired:
                raise closed_error(OPERATION)
            batch = running.take()
        except _native.Closed:
            if lifetime.exiting and threading.current_thread().daemon:
                raise SystemExit from None  # ends the thread without a traceback
            if running.superseded:
                raise RuntimeError(
                    f"{OPERATION}: this iterator was ended by a newer iter() or load_state_dict(). "
                    "Use one loop at a time, or one prefetch for each."
                ) from None
            raise
        placement = running.shared.context.placement
        if placement.warning:
            placement.issue_warning(2)
        return batch

    @lifetime.unless_finalizing
    def close(self) -> None:
        _end(self._pass, self._source)

    def _forebay_stream(self) -> "PassIterator":
        return self


def _has_ended(running: Pass) -> bool:
    return running.exhausted or running.retired or running.stopped


def _count_left(ended: Pass | None) -> int:
    return max(0, ended.made - ended.delivered()) if ended else 0


def _end(running: Pass, source: object) -> None:
    was_running = not _has_ended(running)
    unread = running.retire()
    if not (running.join(CLOSE_TIMEOUT_S) and was_running):
        return
    if running.auto and running.auto.guard:
        running.auto.guard.take_back(running.delivered())
    if left := _count_left(running):
        with contextlib.suppress(TypeError):
            _left_by_source[source] = left
    elif unread and running in unread.passes and not running.source_has_ended:
        unread.passes.remove(running)
        running.stop()
    if unread and not unread.passes:
        unread.drop()
    drop_abandoned()


def length_of(source: object) -> int:
    if not isinstance(source, Sized):
        raise TypeError(f"{OPERATION}: the source, a {type(source).__name__}, has no len().")
    return len(source)


def name_of(source: Any) -> str:
    is_function = type(source) in (FunctionType, GeneratorType, MethodType)
    return str((source if is_function else type(source)).__name__)


def is_iterable(source: object) -> bool:
    return hasattr(type(source), "__iter__") or hasattr(type(source), "__getitem__")
