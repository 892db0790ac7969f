"""One pass over a prefetched source: what goes into its lane, and what comes out."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._base import lifetime
from .._base.errors import closed_error, not_an_ending
from .._pipeline.context import PipelineContext
from .._pipeline.depth_tuner import MAX_DEPTH, AutoDepth, DepthTuner
from .._pipeline.iterator import Receiver
from .._pipeline.source_thread import SourceThread, blame_thread
from .._sources.saved_state import Snapshot, SourceStates, getters_of
from .._transfer.batch import BatchError, BatchSpec, Packer, Unpacker
from . import OPERATION
from .rewinding import Marks, is_one_way, marks_of
from .unread import Resumed, Unread, stream_of


@dataclass(slots=True)
class Shared:
    """What all passes of one pipeline have in common."""

    source_name: str
    context: PipelineContext
    packer: Packer
    depth: int
    tuner: DepthTuner | None
    unstaged_bytes: int = 0


class Pass(Receiver):
    """Reads `iterator`, which `source` gave, after any batches of it that are still `unread`.

    The thread refers only to this, so dropping the user's iterator can end it.
    """

    def __init__(
        self,
        shared: Shared,
        source: object,
        iterator: Iterator[object],
        unread: Unread | None,
        auto: AutoDepth | None,
    ) -> None:
        self.shared, self.auto = shared, auto
        self.exhausted = self.stopped = self.superseded = self.retired = False
        self.source_has_ended = False
        self.inline = shared.depth == 0
        self.source: object = source  # until the thread has left it
        self.iterator: object = iterator  # likewise
        self.stream: object = stream_of(iterator)  # until the pass has ended
        self.start_marks: Marks = unread.start if unread else self._marks()
        self.stop_marks: Marks = {}
        self._depth = auto.depth if auto else max(shared.depth, 1)
        super().__init__(shared.context.open_lane(self._depth, self.inline))
        self._unpacker = Unpacker(self._lane)
        self._guard = auto.guard if auto else None
        # A loop would call its `__iter__`: it may have none, or rewind there.
        self._batches: Iterator[object] = map(next, itertools.repeat(iterator))
        self._earlier = unread.passes if unread else ()
        if unread:
            self._batches = Resumed(unread, self._batches)
        self._taken: tuple[int, object] | None = None  # read from the source, not yet in the lane
        self._notes: dict[int, BatchSpec | BatchError] = {}
        self.made = 0
        getters = {} if self.inline else getters_of(source)
        self._states = SourceStates(getters) if getters else None
        self._note_state(0)
        self._reader = None if self.inline else SourceThread("forebay-prefetch")
        lifetime.register(self)

    def _marks(self) -> Marks:
        return {} if is_one_way(self.iterator) else marks_of(self.source, self.iterator)

    # The producer's side

    def start(self) -> None:
        if self._reader and not self._reader.started and not self.stopped:
            self._reader.start(self._read)

    def _read(self, settings: contextlib.AbstractContextManager[None]) -> None:
        try:
            with contextlib.ExitStack() as stack, contextlib.suppress(_native.Closed):
                try:
                    stack.enter_context(settings)
                except Exception as error:  # such as a failed GPU: the consumer must hear
                    self._batches = _raise(error)
                while self._produce(BaseException):
                    pass
                self.stop_marks = self._marks()
        except BaseException:  # such as no memory to report an error: nobody must wait for more
            self._lane.close()
            raise
        finally:
            self._lane.stop_clocks()
            self._let_source_go()  # a generator's clean-up runs on its own thread
            if self.stopped:
                self._notes.clear()

    def _produce(self, catching: type[BaseException]) -> bool:
        """Fills one ticket with a batch or an error. False once there are to be no more."""
        lane, packer = self._lane, self.shared.packer
        ticket = lane.claim()
        if self.retired:
            lane.finish()
            return False
        try:
            if self._taken is None or self._taken[0] != ticket:
                if self._states:
                    self._states.begin_batch(ticket)
                # Python looks for Ctrl-C after a call of next(), but not after a loop's own.
                for item in self._batches:
                    self._taken = ticket, item
                    break
                else:
                    self.source_has_ended = True
                    self._note(ticket, None)
                    lane.finish()
                    return False
            spec, staged = packer.pack(self._taken[1])
            self._note(ticket, spec)
            try:
                lane.put(staged, spec.plan.modes, packer.borrow)
            except MemoryError as error:
                raise spec.blame(error) from None
        except catching as error:
            if not lane.holds_ticket():  # an interrupt, just after the ticket was filled
                raise
            if not self.inline:
                blame_thread(OPERATION, error)
            self._note(ticket, BatchError("error", not_an_ending(OPERATION, error)))
            lane.fail()
        self._taken = None
        return True

    def _note(self, ticket: int, spec: BatchSpec | BatchError | None) -> None:
        if self._guard:
            self._guard.made(ticket)
        if spec is not None:
            self._notes[ticket], self.made = spec, ticket + 1
            if self._states:
                self._note_state(ticket + 1)

    def _note_state(self, made: int) -> None:
        states, auto = self._states, self.auto
        if states is None:
            return
        if earlier := next(filter(None, (each.snapshot() for each in list(self._earlier))), None):
            states.snapshots[made] = earlier
        elif not (auto and auto.held_because and made == self._lane.popped() + 1):
            states.take(made)
            if auto and states.are_costly:
                auto.held_because = "saving the source's state takes longer than making a batch"

    # The consumer's side

    def _build(self) -> tuple[int, Any]:
        """Waits for the front ticket, and rebuilds its batch without popping it."""
        lane, shared, guard = self._lane, self.shared, self._guard
        if self.exhausted:
            raise StopIteration
        if self._reader is None:
            try:
                if lane.needs_batch():
                    self._produce(Exception)
            finally:
                lane.stop_clocks()
        elif not self._reader.started:
            self.start()
        if guard and guard.watching:
            guard.enter()
        try:
            ticket = lane.front()
        except MemoryError:  # the device had no room for this batch
            self._notes.pop(lane.popped() - 1, None)
            raise
        if ticket is None:
            self._finish()
            raise StopIteration
        if self._states:
            self._states.snapshots.pop(ticket - 1, None)
        spec = self._notes.get(ticket)
        if spec is None:
            raise closed_error(OPERATION)
        size = spec.plan.bytes if isinstance(spec, BatchSpec) else 0
        if (
            self.auto
            and not self.retired
            and (depth := self.auto.step(ticket, size)) != self._depth
        ):
            lane.set_depth(depth)
            self._depth = depth
        if guard and guard.shared:
            guard.issue_warning()
        if isinstance(spec, BatchError):
            self._notes.pop(ticket, None)
            raise spec.take()

        arrays = self._unpacker.receive(ticket, spec)
        try:
            batch = spec.build(arrays)
        except Exception:  # which would come again
            self._pop(ticket)
            raise
        shared.unstaged_bytes += spec.plan.unstaged_bytes
        return ticket, batch

    def _pop(self, ticket: int) -> None:
        self._lane.pop(ticket)
        self._notes.pop(ticket, None)
        if self._unpacker.looks_ahead:
            self._unpacker.look_ahead(self._notes.get)

    def _finish(self) -> None:
        self.exhausted = True
        self._states = self.stream = None
        if self._guard:
            self._guard.end()
        if self.inline:
            self._let_source_go()

    def snapshot(self) -> Snapshot | None:
        """The source's state just after it made the last delivered batch. None if it still has."""
        return self._states.snapshots.get(self.delivered()) if self._states else None

    # The end

    def retire(self) -> Unread | None:
        """Ends the thread, but keeps what has been read for a later pass over the same iterator.

        Returns where it is kept. If it cannot be, the pass is stopped.
        """
        if self.retired or self.stopped:
            return None
        is_whole = not self.shared.context.placement.shares  # or it would be split again
        is_running = self._reader is not None and self._reader.started and not self.exhausted
        # A consumer that is waiting can be woken only by closing the lane.
        if not (is_whole and is_running and self._lock.acquire(blocking=False)):
            self.stop()
            return None
        try:
            if self._guard:
                self._guard.end()
            kept = Unread.of(self.stream) or Unread(self.stream)
            kept.start = self.start_marks
            kept.passes.appendleft(self)
            self.stream, self.retired = None, True
            self._lane.set_depth(max(self._depth, MAX_DEPTH) + 1)  # to wake the thread
            return kept
        finally:
            self._lock.release()

    def stop(self) -> None:
        if self.stopped:
            return
        self.stopped, self.stream = True, None
        self._close_lane()
        self._unpacker.drop()
        self._notes.clear()
        if self._guard:
            self._guard.end()
        if self._reader is None or not self._reader.started:
            self._let_source_go()

    def _let_source_go(self) -> None:
        if self._states:
            self._states.release_source()
        self._taken = self.source = self.iterator = None
        self._batches = iter(())

    def join(self, timeout: float) -> bool:
        return self._reader is None or self._reader.join(timeout)

    def interrupt(self) -> None:
        if self._reader:
            self._reader.interrupt()

    def disown(self) -> None:
        self.stopped = True
        self._reader = None
        self._forget_parent()


def _raise(error: Exception) -> Iterator[object]:
    yield from ()
    raise error
