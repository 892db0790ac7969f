"""A run is a loader's lane from one position on, with whatever fills it."""

import contextlib
import pickle
import warnings
from collections.abc import Sequence
from typing import Any

from .. import _lifetime, _native
from .._batch import LocalPacking, Note, Remark
from .._delivery import Delivery
from .._reader import Reader
from .._receiver import Failure, Receiver
from .._workers import errors
from .._workers.processes import CHECK_PERIOD_S, Processes
from .._workers.shipping import Dock, Signal
from .arrays import NativeSource
from .making import Maker, Recipe
from .order import OPERATION, Order, Position

ON_DEVICE = 2  # the rest of what is read ahead waits on the host
SMALL_BATCHES_BYTES = 4 << 20  # "auto" goes deeper up to this, so that producers wake less often
MOST_SKIP_WARNINGS = 20
_USER = 5  # how far up the stack the loop is, from where warnings are issued


class Ended(Exception):  # noqa: N818
    """The run was stopped."""


class Run(Receiver[Note]):
    """Its tickets go on from one epoch into the next, and `end` says where this one's stop."""

    reads_on = True  # whether it can read into the next epoch

    def __init__(self, delivery: Delivery, order: Order, start: Position, producers: int) -> None:
        self.delivery, self.order, self.epoch, self.end = delivery, order, start.epoch, 0
        self.stopped = self.broken = False
        self._schedule = order.schedule(start)
        self._usual = max(2, 2 * producers) if producers else 1
        self._most = max(16, 4 * self._usual) if producers and delivery.depth is None else 0
        self._largest = -1
        self._remarked = -1
        self._depth = (producers and delivery.depth) or (1 if delivery.depth == 0 else self._usual)
        delivery.depth_in_use = self._depth if producers and delivery.depth != 0 else 0
        super().__init__(OPERATION, delivery.open_lane(self._depth, delivery.depth == 0, ON_DEVICE))
        self._lane.set_limit(0)
        _lifetime.register(self)

    def open(self, epoch: int, reads_on: bool) -> None:
        end = self._schedule.start_of(epoch + 1)
        self.epoch, self.end = epoch, end
        self._lane.set_limit(
            self._schedule.start_of(epoch + 2) if reads_on and self.reads_on else end
        )

    def position(self) -> Position:
        return Position(self.epoch, self._schedule.offset_at(self.epoch, self.delivered()))

    def demand(self) -> _native.Demand:
        return _native.Demand(self._lane)

    def _build(self) -> tuple[int, Any]:
        lane = self._lane
        if lane.popped() >= self.end and not self.stopped:
            raise StopIteration
        try:
            ticket, note = self._front()
            arrays = note.route.receive(lane, note.spec)
        except _native.Closed:
            if self.stopped:
                raise Ended from None
            raise  # the dataset's own
        if note.route.bytes > self._largest:
            self._deepen(note.route.bytes)
        try:
            batch = note.fill(arrays)
        except Exception as error:  # a container's own code, which would fail again
            self._discard(ticket)
            raise Failure(error).take(OPERATION) from error.__cause__
        if note.remarks or self.delivery.placement.warning:
            self._pass_on(ticket, note.remarks)
        return ticket, batch

    def _front(self) -> tuple[int, Note]:
        raise NotImplementedError

    def _deepen(self, size: int) -> None:
        self._largest = size
        if self._most:
            self._depth = max(self._usual, min(self._most, SMALL_BATCHES_BYTES // (size + 1)))
            self.delivery.depth_in_use = self._depth
            self._lane.set_depth(self._depth)

    def _pass_on(self, ticket: int, remarks: Sequence[Remark]) -> None:
        """Once for a ticket, even if warnings are errors and it is asked for again."""
        delivery, texts = self.delivery, []
        for kind, text in remarks if ticket != self._remarked else ():
            if kind == "skip":
                delivery.skipped += 1
                if delivery.skipped == MOST_SKIP_WARNINGS:
                    texts.append(f'{text}\nLater ones are only counted, in stats()["skipped"].')
                elif delivery.skipped < MOST_SKIP_WARNINGS:
                    texts.append(text)
            elif text not in delivery.warned:
                delivery.warned.add(text)
                texts.append(text)
        self._remarked = ticket
        for text in texts:
            warnings.warn(text, stacklevel=_USER)
        delivery.placement.issue_warning(_USER)

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            self._close_lane()

    def join(self, timeout: float) -> bool:
        return True

    def interrupt(self) -> None:
        pass

    def disown(self) -> None:
        self._forget_parent()


class ThreadRun(Run):
    """Python threads in this process. With none, the consumer's own."""

    def __init__(
        self, delivery: Delivery, order: Order, start: Position, recipe: Recipe, threads: int
    ) -> None:
        super().__init__(delivery, order, start, threads)
        self._recipe = recipe
        self._set_epoch = getattr(recipe.dataset, "set_epoch", None)
        self.reads_on = self._set_epoch is None  # all threads share the dataset, and so its epoch
        self._readers = [Reader("forebay-loader") for _ in range(threads)]
        self._own = None if threads else self._equip(True)

    def _equip(self, waited_for: bool) -> tuple[_native.Producer, Maker]:
        producer = _native.Producer(self._lane, waited_for)
        packing = LocalPacking(OPERATION, self.delivery.placement, self.delivery.keep)
        return producer, Maker(self._recipe, producer, packing)

    def open(self, epoch: int, reads_on: bool) -> None:
        if self._set_epoch:
            self._set_epoch(epoch)
        super().open(epoch, reads_on)
        for reader in self._readers:
            if not reader.started:
                reader.start(self._read)

    def _read(self, settings: contextlib.AbstractContextManager[None]) -> None:
        producer, maker = self._equip(False)
        with contextlib.ExitStack() as stack, contextlib.suppress(_native.Closed):
            with contextlib.suppress(Exception):  # a failed GPU, which the upload will report
                stack.enter_context(settings)
            while True:
                self._produce(producer, maker, BaseException)

    def _produce(
        self, producer: _native.Producer, maker: Maker, catching: type[BaseException]
    ) -> None:
        ticket = producer.claim()
        try:
            staged, modes, self._notes[ticket] = maker.make(self._schedule.task(ticket)[1])
            producer.put(staged, modes)
        except catching as error:
            self._notes[ticket] = Failure(error)
            producer.fail()
        finally:
            maker.release()
            producer.stop_clocks()
            if self.stopped:
                self._notes.clear()

    def _front(self) -> tuple[int, Note]:
        if self._own and self._own[0].needs_batch():
            self._produce(*self._own, Exception)
        ticket = self._lane.front()
        assert ticket is not None
        return ticket, self._note_at(ticket)

    def join(self, timeout: float) -> bool:
        return all(reader.join(timeout / len(self._readers)) for reader in self._readers)

    def interrupt(self) -> None:
        for reader in self._readers:
            reader.interrupt()

    def disown(self) -> None:
        super().disown()
        self._readers = []


class ProcessRun(Run):
    """Worker processes, which outlast it unless it breaks."""

    def __init__(
        self, delivery: Delivery, order: Order, start: Position, processes: Processes
    ) -> None:
        super().__init__(delivery, order, start, len(processes.processes))
        self._processes, self._crew = processes, processes.crew
        self._dock = Dock(OPERATION, delivery.placement)
        self._ahead = delivery.depth != 0
        self._least = 1  # tickets to send at once
        self._crew.attach(self._lane, True)
        self._crew.brief(pickle.dumps((order, start)))

    def open(self, epoch: int, reads_on: bool) -> None:
        super().open(epoch, reads_on)
        if self._ahead:
            self._crew.fill(1)

    def _front(self) -> tuple[int, Note]:
        lane = self._lane
        ticket = self._await()
        try:
            note = self._dock.read(lane)
        except TypeError:
            self._discard(ticket)
            raise
        if isinstance(note, Note):
            return ticket, note
        raise self._heed(ticket, note)

    def _await(self) -> int:
        """Fails over what the workers were doing: a new run makes the same batches again."""
        lane, crew = self._lane, self._crew
        if crew.lost() is None and lane.has_front():
            return lane.front()  # type: ignore[return-value]
        try:
            while crew.lost() is None:
                crew.fill(1)
                with contextlib.suppress(TimeoutError):
                    return lane.front(CHECK_PERIOD_S)  # type: ignore[return-value]
                if self._processes.death():
                    break
        except KeyboardInterrupt:  # perhaps at a sample that will never come
            self._break()
            raise
        raise self._mourn()

    def _heed(self, ticket: int, signal: Signal) -> BaseException:
        if signal.kind == "lost":
            return self._mourn()
        error = errors.land(signal.detail)
        self._discard(ticket)
        return error

    def _mourn(self) -> BaseException:
        if self.stopped:
            return Ended()
        death = self._processes.death()
        self._break()
        return death or Ended()

    def _break(self) -> None:
        self.broken = not self.stopped
        self.stop()
        self._processes.dismiss(0)

    def _deepen(self, size: int) -> None:
        super()._deepen(size)
        self._least = max(1, (self._depth - self._usual) // 2) if self._most else 1

    def _pop(self, ticket: int) -> None:
        self._lane.pop(ticket)
        if self._ahead:
            self._crew.fill(self._least)


class NativeRun(Run):
    """Native threads, and the consumer's while it would wait."""

    def __init__(
        self, delivery: Delivery, order: Order, start: Position, source: NativeSource, threads: int
    ) -> None:
        self._source = source
        self._packing = LocalPacking(OPERATION, delivery.placement, delivery.keep)
        self._by_count: dict[int, Note] = {}
        self._gatherer: _native.Gatherer | None = None
        modes = self._note_for(min(order.batch_size, order.length)).route.modes
        super().__init__(delivery, order, start, threads)
        to_device = [mode[1] for mode in modes]
        self._gatherer = _native.Gatherer(
            self._lane, source.rows, to_device, self._schedule, threads
        )

    def _note_for(self, count: int) -> Note:
        note: Note = self._packing.pack(self._source.example(count), ())[2]
        self._by_count[count] = note
        return note

    def _front(self) -> tuple[int, Note]:
        assert self._gatherer is not None
        self._gatherer.help()
        ticket = self._lane.front()
        assert ticket is not None
        count = self._schedule.count(ticket)
        return ticket, self._by_count.get(count) or self._note_for(count)

    def stop(self) -> None:
        super().stop()
        if self._gatherer is not None:
            self._gatherer.stop()
