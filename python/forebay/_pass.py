"""One pass over a prefetched source: the thread that reads it, and the lane that it fills."""

import contextlib
import contextvars
import copy
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from . import _lifetime, _native
from ._batch import Packed
from ._frameworks import load
from ._keep import KeepOnHost
from ._nest import unflatten
from ._pacer import Pacer
from ._placement import Placement

OPERATION = "prefetch"
LIVE: Any = object()  # in place of a state: nothing is read ahead, so ask the source
_END = object()


@dataclass(slots=True)
class Shared:
    """What all passes of one pipeline have in common."""

    source: Any
    placement: Placement
    keep: KeepOnHost
    borrow: bool
    depth: int
    pacer: Pacer | None
    counters: _native.Counters
    unstaged_bytes: int = 0


@dataclass(slots=True)
class Failure:
    error: Any

    def take(self) -> BaseException:
        """Gives the error up, or its traceback would keep it alive through the raising frame."""
        error, self.error = self.error, None
        if not isinstance(error, StopIteration):
            return error  # type: ignore[no-any-return]
        wrapped = RuntimeError(f"{OPERATION}: a container in the batch raised StopIteration.")
        wrapped.__cause__ = error
        return wrapped


def closed_error() -> _native.Closed:
    return _native.Closed(f"{OPERATION}: the pipeline is closed. Make a new one.")


class Pass:
    """The thread refers only to this, so dropping the user's iterator can end it."""

    def __init__(self, shared: Shared, batches: Iterator[Any]) -> None:
        self.shared = shared
        self.exhausted = self.stopped = self.superseded = False
        self.inline = shared.depth == 0
        self._depth = shared.pacer.depth if shared.pacer else max(shared.depth, 1)
        self._lane = _native.Lane(shared.counters, shared.placement.gpu, self._depth, self.inline)
        self._batches: Iterator[Any] | None = batches
        self._taken: tuple[int, Any] | None = None  # read from the source, not yet in the lane
        self._notes: dict[int, Packed | Failure] = {}
        self._get_state = None if self.inline else getattr(shared.source, "state_dict", None)
        self._states = {0: self._snapshot()}  # by the number of tickets delivered
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._finished = threading.Event()
        self._disowned = False
        _lifetime.register(self)
        if shared.pacer:
            shared.pacer.restart()
        if not self.inline:
            torch: Any = load("torch") if "torch" in sys.modules else None
            self._thread = threading.Thread(
                target=contextvars.copy_context().run,
                args=(self._read, torch and torch.thread_state()),
                name="forebay-prefetch",
                daemon=True,
            )
            self._thread.start()

    # The producer's side

    def _read(self, inherit: Callable[[], None] | None) -> None:
        try:
            with contextlib.suppress(_native.Closed):
                while self._produce(BaseException, inherit):
                    inherit = None
        finally:
            self._lane.stop_clocks()
            self._taken = self._batches = None  # a generator's clean-up runs on its own thread
            if self.stopped:
                self._notes.clear()
            self._finished.set()

    def _produce(
        self, catching: type[BaseException], prepare: Callable[[], None] | None = None
    ) -> bool:
        """Fills one ticket with a batch or an error. False at the source's end."""
        lane, shared = self._lane, self.shared
        ticket = lane.claim()
        batches = self._batches
        try:
            if prepare:
                prepare()
            if self._taken is None or self._taken[0] != ticket:
                self._taken = ticket, _END if batches is None else next(batches, _END)
            batch = self._taken[1]
            if batch is _END:
                lane.finish()
                return False
            packed = Packed(OPERATION, batch, shared.placement, shared.keep, shared.borrow)
            self._note(ticket, packed)
            packed.put(lane, shared.borrow)
        except catching as error:
            self._note(ticket, Failure(error))
            lane.fail()
        self._taken = None
        return True

    def _note(self, ticket: int, note: Packed | Failure) -> None:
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

    def take(self) -> Any:
        """The next batch. Whatever else ends the call, it stays at the front."""
        lane = self._lane
        with self._lock:
            if self.exhausted:
                raise StopIteration
            if self.inline and lane.needs_batch():
                try:
                    self._produce(Exception)
                finally:
                    lane.stop_clocks()
            try:
                ticket = lane.front()
            except MemoryError:  # the device had no room for this batch
                self._forget(lane.popped() - 1)
                raise
            if ticket is None:
                self.exhausted = True
                self._states.clear()
                self._batches = None
                raise StopIteration
            note = self._notes.get(ticket)
            if note is None:
                raise closed_error()
            if isinstance(note, Failure):
                self._forget(ticket)
                raise note.take()

            arrays = note.receive(lane)
            if (pacer := self.shared.pacer) and (depth := pacer.step(note.bytes)) != self._depth:
                lane.set_depth(depth)
                self._depth = depth
            try:
                batch = unflatten(note.spec, iter(arrays))
            except Exception:  # a container's own code, which would fail again
                self._forget(ticket)
                raise
            self.shared.unstaged_bytes += note.unstaged_bytes
            self._forget(ticket)
            return batch

    def _forget(self, ticket: int) -> None:
        self._lane.pop(ticket)
        self._notes.pop(ticket, None)
        self._states.pop(ticket, None)

    def state(self) -> Any:
        """The source's state just after it made the last delivered batch."""
        return self._states.get(self._lane.popped(), LIVE)

    # The end

    def stop(self) -> None:
        if self.stopped:
            return
        self.stopped = True
        self._lane.close()
        self._notes.clear()
        if self.inline:
            self._taken = self._batches = None

    def join(self, timeout: float | None) -> None:
        """Waits for the thread to leave the source. Ctrl-C ends the wait."""
        thread = self._thread
        if thread is None or self._disowned or thread is threading.current_thread():
            return
        if thread.ident is not None and self._finished.wait(timeout):
            thread.join()

    def disown(self) -> None:
        self.stopped = self._disowned = True
        self._lock = threading.RLock()
