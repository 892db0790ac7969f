"""Batches made by Python threads of this process."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

from .. import _native
from .._base.errors import not_an_ending
from .._transfer.batch import BatchError, BatchSpec, Packed
from .context import PipelineContext
from .depth_tuner import AutoDepth, DepthTuner
from .executor import Ended, Feed, count_threads
from .random_guard import RandomGuard
from .source_thread import SourceThread, blame_thread

STOP_TIMEOUT_S = 0.5  # for the sample that a thread is making. It may never come.


class Making(Protocol):
    def make_for(self, ticket: int) -> Packed: ...

    def release(self) -> None:
        """The batch has been put, or has failed."""


class ThreadFeed(Feed):
    """`equip` makes each thread's tools. No ticket is begun before the lane's limit is raised.

    `dismiss` is called at the stop, to have the tools give up the batches that they are making.
    """

    def __init__(
        self,
        context: PipelineContext,
        workers: int,
        equip: Callable[[_native.BatchWriter], Making],
        dismiss: Callable[[], None] = lambda: None,
        shuffles_first: bool = True,
    ) -> None:
        self._dismiss = dismiss
        threads = count_threads(context, workers)
        self._notes: dict[int, BatchSpec | BatchError] = {}
        self._readers = [SourceThread("forebay-loader") for _ in range(threads)]
        super().__init__(context, threads)
        self.lane.set_limit(0)
        self._equip = equip
        self._own = None if threads else self._tools(True)
        self._guard: RandomGuard | None = None
        self._auto: AutoDepth | None = None
        if threads and context.depth is None:
            earlier = context.auto.guard if context.auto else None
            self._guard = RandomGuard(context.operation, earlier, shuffles_first)
            # A thread that the user did not ask for must not slow the loop.
            tuner = DepthTuner() if threads > workers else None
            self._auto = context.auto = AutoDepth(self._guard, tuner, self.depth)
            self._most = 0 if tuner else self._most
            self._set_depth(0)
        try:
            for reader in self._readers:
                reader.start(self._read)
        except BaseException:
            self.stop()
            raise

    def _tools(self, waited_for: bool) -> tuple[_native.BatchWriter, Making]:
        producer = _native.BatchWriter(self.lane, waited_for)
        return producer, self._equip(producer)

    def _read(self, settings: contextlib.AbstractContextManager[None]) -> None:
        try:
            producer, maker = self._tools(False)
            with contextlib.ExitStack() as stack, contextlib.suppress(_native.Closed):
                with contextlib.suppress(Exception):  # a failed GPU, which the upload will report
                    stack.enter_context(settings)
                while True:
                    self._produce(producer, maker, BaseException)
        except BaseException:  # such as no memory to report an error: nobody must wait for more
            self.stop()
            raise

    def _produce(
        self, producer: _native.BatchWriter, maker: Making, catching: type[BaseException]
    ) -> None:
        ticket = producer.claim()
        try:
            staged, modes, self._notes[ticket] = maker.make_for(ticket)
            self._note_draws(ticket)
            producer.put(staged, modes)
        except catching as error:
            if not producer.holds_ticket():  # an interrupt, just after the ticket was filled
                raise
            if self._readers:
                blame_thread(self.context.operation, error)
                self._note_draws(ticket)
            self._notes[ticket] = BatchError("error", not_an_ending(self.context.operation, error))
            producer.put([], [])
        finally:
            maker.release()
            producer.stop_clocks()
            if self.stopped:
                self._notes.clear()

    def _note_draws(self, ticket: int) -> None:
        if self._auto and self._auto.guard and len(self._readers) == 1:
            self._auto.guard.made(ticket)

    def _front(self) -> tuple[int, BatchSpec | BatchError]:
        if self._own and self._own[0].needs_batch():
            self._produce(*self._own, Exception)
        self.before_wait()
        ticket: Any = self.lane.front()
        spec = self._notes.get(ticket)
        if spec is None:
            raise Ended
        if self._auto and self._guard:
            size = spec.plan.bytes if isinstance(spec, BatchSpec) else 0
            if (depth := self._auto.step(ticket, size)) != self.depth:
                self._set_depth(depth)
            self._guard.issue_warning()
        return ticket, spec

    def before_wait(self) -> None:
        """From here to the next batch, random draws are the source's. May be repeated."""
        if self._guard and self._guard.watching:
            self._guard.enter()

    def _deepen(self, size: int) -> None:
        if self._auto is None:
            return super()._deepen(size)
        self._auto.most, self._largest = self._depth_for(size), size
        return None

    def _peek(self, ticket: int) -> BatchSpec | BatchError | None:
        return self._notes.get(ticket)

    def pop(self, ticket: int) -> None:
        super().pop(ticket)
        self._notes.pop(ticket, None)

    def discard(self, ticket: int) -> None:
        self.lane.discard(ticket)
        self._notes.pop(ticket, None)

    def stop(self) -> None:
        super().stop()
        self._dismiss()
        self._notes.clear()
        if guard := self._guard:
            self._guard = None
            guard.end()
            if guard.can_take_back and self._readers and self.join(STOP_TIMEOUT_S):
                guard.take_back(self.lane.popped())
