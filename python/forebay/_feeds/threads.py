"""Batches made by Python threads of this process."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

from .. import _native
from .._batch import Note, Packed, Signal
from .._delivery import Delivery
from .._pacer import Pacer
from .._reader import Reader
from .._receiver import not_an_ending
from . import Ended, Feed, count_threads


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
        delivery: Delivery,
        workers: int,
        equip: Callable[[_native.Producer], Making],
        dismiss: Callable[[], None] = lambda: None,
    ) -> None:
        self._dismiss = dismiss
        threads = count_threads(delivery, workers)
        self._notes: dict[int, Note | Signal] = {}
        self._readers = [Reader("forebay-loader") for _ in range(threads)]
        super().__init__(delivery, threads)
        self.lane.set_limit(0)
        self._equip = equip
        self._own = None if threads else self._tools(True)
        # A thread that the user did not ask for must not slow the loop.
        self._pacer = Pacer() if threads > workers and delivery.depth is None else None
        self._pace = self.depth
        if self._pacer:
            self._most = 0
        try:
            for reader in self._readers:
                reader.start(self._read)
        except BaseException:
            self.stop()
            raise

    def _tools(self, waited_for: bool) -> tuple[_native.Producer, Making]:
        producer = _native.Producer(self.lane, waited_for)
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
        self, producer: _native.Producer, maker: Making, catching: type[BaseException]
    ) -> None:
        ticket = producer.claim()
        try:
            staged, modes, self._notes[ticket] = maker.make_for(ticket)
            producer.put(staged, modes)
        except catching as error:
            if not producer.holds_ticket():  # an interrupt, just after the ticket was filled
                raise
            self._notes[ticket] = Signal("error", not_an_ending(self.delivery.operation, error))
            producer.put([], [])
        finally:
            maker.release()
            producer.stop_clocks()
            if self.stopped:
                self._notes.clear()

    def _front(self) -> tuple[int, Note | Signal]:
        if self._own and self._own[0].needs_batch():
            self._produce(*self._own, Exception)
        ticket: Any = self.lane.front()
        note = self._notes.get(ticket)
        if note is None:
            raise Ended
        if self._pacer and isinstance(note, Note):
            pace = min(self._pacer.step(note.route.bytes), self.depth)
            if pace != self._pace:
                self.lane.set_depth(pace)
                self._pace = self.delivery.depth_in_use = pace
        return ticket, note

    def _peek(self, ticket: int) -> Note | Signal | None:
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
