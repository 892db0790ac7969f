"""One pass over a prefetched source: what goes into its lane, and what comes out."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from . import _lifetime, _native
from ._batch import Note, Packer, Unpacker
from ._delivery import Delivery
from ._pacer import Pacer
from ._reader import Reader
from ._receiver import Receiver, closed_error, not_an_ending

OPERATION = "prefetch"
LIVE: Any = object()  # in place of a state: nothing is read ahead, so ask the source


@dataclass(slots=True)
class Shared:
    """What all passes of one pipeline have in common."""

    source: Any
    delivery: Delivery
    packer: Packer
    depth: int
    pacer: Pacer | None
    unstaged_bytes: int = 0


@dataclass(slots=True)
class Failure:
    error: Any

    def take(self) -> BaseException:
        """Gives the error up, or its traceback would keep it alive through the raising frame."""
        error, self.error = self.error, None
        return not_an_ending(OPERATION, error)


class Pass(Receiver):
    """The thread refers only to this, so dropping the user's iterator can end it."""

    def __init__(self, shared: Shared, batches: Iterator[Any]) -> None:
        self.shared = shared
        self.exhausted = self.stopped = self.superseded = False
        self.inline = shared.depth == 0
        self._depth = shared.pacer.depth if shared.pacer else max(shared.depth, 1)
        super().__init__(shared.delivery.open_lane(self._depth, self.inline))
        self._unpacker = Unpacker(self._lane)
        self._batches = _steps_of(batches)
        self._taken: tuple[int, Any] | None = None  # read from the source, not yet in the lane
        self._notes: dict[int, Note | Failure] = {}
        self._get_state = None if self.inline else getattr(shared.source, "state_dict", None)
        self._states = {0: self._snapshot()}  # by the number of tickets delivered
        self._reader = None if self.inline else Reader("forebay-prefetch")
        _lifetime.register(self)
        if shared.pacer:
            shared.pacer.restart()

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
        except BaseException:  # such as no memory to report an error: nobody must wait for more
            self._lane.close()
            raise
        finally:
            self._lane.stop_clocks()
            self._let_source_go()  # a generator's clean-up runs on its own thread
            if self.stopped:
                self._notes.clear()

    def _produce(self, catching: type[BaseException]) -> bool:
        """Fills one ticket with a batch or an error. False at the source's end."""
        lane, packer = self._lane, self.shared.packer
        ticket = lane.claim()
        try:
            if self._taken is None or self._taken[0] != ticket:
                # Python looks for Ctrl-C after a call of next(), but not after a loop's own.
                for item in self._batches:
                    self._taken = ticket, item
                    break
                else:
                    lane.finish()
                    return False
            note, staged = packer.pack(self._taken[1])
            self._note(ticket, note)
            try:
                lane.put(staged, note.route.modes, packer.borrow)
            except MemoryError as error:
                raise note.blame(error) from None
        except catching as error:
            if not lane.holds_ticket():  # an interrupt, just after the ticket was filled
                raise
            self._note(ticket, Failure(error))
            lane.fail()
        self._taken = None
        return True

    def _note(self, ticket: int, note: Note | Failure) -> None:
        self._notes[ticket] = note
        if self._get_state is not None:
            self._states[ticket + 1] = self._snapshot()

    def _snapshot(self) -> Any:
        if self._get_state is None:
            return LIVE
        try:
            return copy.deepcopy(self._get_state())
        except Exception as error:  # of concern only to someone who asks for the state
            return Failure(error)

    # The consumer's side

    def _build(self) -> tuple[int, Any]:
        """Waits for the front ticket, and rebuilds its batch without popping it."""
        lane, shared = self._lane, self.shared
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
        try:
            ticket = lane.front()
        except MemoryError:  # the device had no room for this batch
            self._notes.pop(lane.popped() - 1, None)
            raise
        if ticket is None:
            self.exhausted = True
            self._states.clear()
            self._let_source_go()
            raise StopIteration
        if self._get_state is not None:
            self._states.pop(ticket - 1, None)
        note = self._notes.get(ticket)
        if note is None:
            raise closed_error(OPERATION)
        if isinstance(note, Failure):
            self._notes.pop(ticket, None)
            raise note.take()

        route = note.route
        arrays = self._unpacker.receive(ticket, note)
        if shared.pacer and (depth := shared.pacer.step(route.bytes)) != self._depth:
            lane.set_depth(depth)
            self._depth = depth
        try:
            batch = note.build(arrays)
        except Exception:  # which would come again
            self._pop(ticket)
            raise
        shared.unstaged_bytes += route.unstaged_bytes
        return ticket, batch

    def _pop(self, ticket: int) -> None:
        self._lane.pop(ticket)
        self._notes.pop(ticket, None)
        if self._unpacker.looks_ahead:
            self._unpacker.look_ahead(self._notes.get)

    def state(self) -> Any:
        """The source's state just after it made the last delivered batch."""
        return self._states.get(self.delivered(), LIVE)

    # The end

    def stop(self) -> None:
        if self.stopped:
            return
        self.stopped = True
        self._close_lane()
        self._unpacker.drop()
        self._notes.clear()
        if self.inline:
            self._let_source_go()

    def _let_source_go(self) -> None:
        self._taken, self._batches = None, iter(())

    def join(self, timeout: float) -> bool:
        return self._reader is None or self._reader.join(timeout)

    def interrupt(self) -> None:
        if self._reader:
            self._reader.interrupt()

    def disown(self) -> None:
        self.stopped = True
        self._reader = None
        self._forget_parent()


def _steps_of(batches: Iterator[Any]) -> Iterator[Any]:
    """For a loop, which would otherwise call its `__iter__`: it may have none, or rewind there."""
    return map(next, itertools.repeat(batches))


def _raise(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
