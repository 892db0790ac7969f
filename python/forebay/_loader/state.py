"""Where a `Loader` is in its epochs, and what it has running."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._base import lifetime
from .._base.errors import closed_error
from .._pipeline.context import PipelineContext
from .._pipeline.executor import Ended, Feed
from .._pipeline.workers.processes import WorkerProcesses
from .._sampling.order import OPERATION, Order, Position
from .._sources.arrays import native_source
from .._sources.images.images import image_source
from .reader import Recipe
from .runs import Run
from .worker import Job

STOP_TIMEOUT_S = 0.5  # for a worker to finish the batch that it is making. It may never.
MAX_LOOKS = 2  # in a row, at the same batch. More are a loop that is made of them.
_KILLING_S = 1.5  # for a process to go, once it has been killed


@dataclass(frozen=True)
class Staff:
    mode: str  # "native", "thread", or a way to start processes
    count: int
    persistent: bool


@dataclass(eq=False)
class Turn:
    """One iterator's epoch."""

    run: Run
    start: Position
    was_restored: bool
    first: int  # the run's ticket for its first batch
    finished: bool = False
    dropped: bool = False
    was_steered: bool = False  # so its epoch is also the next iterator's, until it gives a batch
    ended_by: str | None = None

    def taken(self) -> int:
        return self.run.delivered() - self.first

    def is_a_look(self) -> bool:
        """Whether it gave no more than one batch, as `next(iter(loader))` does."""
        return not self.finished and self.taken() <= 1


class LoaderState:
    """No thread or worker refers to this, so dropping the loader and its iterator ends them."""

    def __init__(
        self, recipe: Recipe, staff: Staff, order: Callable[[], Order], context: PipelineContext
    ) -> None:
        self.context = context
        self.closed = False
        self._recipe, self._staff, self._order = recipe, staff, order
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._turn: Turn | None = None
        self._chosen: Position | None = Position(0, 0)  # where the next iterator starts
        self._chosen_at = 0  # how much the last one had delivered by then
        self._restored: Position | None = None
        self._processes: WorkerProcesses | None = None
        self._employed_for: object = None  # all that the processes were told, or took for granted
        self._leaving: list[
            Feed | WorkerProcesses
        ] = []  # stopped, but perhaps in the dataset still
        self._demand: _native.Demand | None = None
        self._looks = 0  # iterators in a row that gave one batch and were left

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close(wait=False)

    def __reduce__(self) -> Any:
        raise TypeError(
            f"{OPERATION}: a loader cannot be pickled. Save its state_dict(), or make it in the "
            "process that uses it."
        )

    # The position

    def epoch(self) -> int:
        chosen, turn = self._chosen, self._turn
        return chosen.epoch if chosen else turn.run.epoch if turn else 0

    def position(self) -> tuple[Order, Position]:
        """Where a loader that is restored from here will start, and in which order."""
        self.context.counters.read()  # raises in a forked child
        chosen, turn = self._chosen, self._turn
        if turn is None or turn.finished:
            return self._order(), chosen or Position(self.epoch() + 1, 0)
        if chosen and turn.run.delivered() == self._chosen_at:
            return self._order(), chosen
        return turn.run.order, turn.run.position()

    def choose(self, epoch: int) -> None:
        self.context.counters.read()
        with self._lock:
            turn, self._looks = self._turn, 0
            if self._restored is None and turn and turn.was_restored and turn.is_a_look():
                self._restored = turn.start
            restored = self._restored
            self._chosen_at = turn.run.delivered() if turn else 0
            self._chosen = restored if restored and restored.epoch == epoch else Position(epoch, 0)

    def steer(self, epoch: int) -> None:
        """As `choose`, but an iterator that has yet to give a batch goes to that epoch itself."""
        self.context.counters.read()
        with self._lock:
            turn = self._turn
            if not turn or turn.dropped or turn.ended_by or turn.finished or turn.taken():
                self.choose(epoch)
                return
            turn.was_steered = True
            if turn.start.epoch != epoch and not self.closed:
                start, old = Position(epoch, 0), turn.run
                old.broken = True  # so that the iterator recovers, if this is cut short
                run = self._start(old.feed.context, old.order, start)
                run.open(epoch, self._staff.persistent)
                turn.run, turn.start, turn.was_restored, turn.first = run, start, False, 0

    def restore(self, position: Position) -> None:
        self.context.counters.read()
        with self._lock:
            self._end_turn("load_state_dict()")
            self._halt()
            if not self._staff.persistent:
                self._dismiss()
            self._restored = position
            self.choose(position.epoch)

    # Iteration

    def iterate(self, context: PipelineContext) -> Iterator[Any]:
        self.context.counters.read()
        with self._lock:
            _end_daemon_at_exit()
            if self.closed:
                raise closed_error(OPERATION)
            order = self._order()
            order.check()
            start = self._chosen or self._after_turn(order)
            if start.offset > order.length:
                raise ValueError(f"{OPERATION}: the dataset has shrunk since the state was loaded.")
            self._end_turn("a newer iter()")
            run = self._turn.run if self._turn else None
            self._chosen_at, self._chosen = run.delivered() if run else 0, start  # in case it fails
            goes_on = (
                run and run.feed.can_go_on() and run.feed.context is context and run.order == order
            )
            is_next = run and run.delivered() == run.end and start == (run.epoch + 1, 0)
            try:
                if not (run and goes_on and is_next):
                    run = self._start(context, order, start)
                iterator = _Iterator(
                    self, Turn(run, start, start == self._restored, run.delivered())
                )
                self._turn = iterator._turn
                run.open(start.epoch, self._staff.persistent)
            except BaseException:
                self._halt()
                for feed in lifetime.running():  # also one that had not become the turn's yet
                    if isinstance(feed, Feed) and feed.context is context:
                        feed.stop()
                raise
            self._chosen = self._restored = None
            return iterator

    def _after_turn(self, order: Order) -> Position:
        """Where the next iterator starts, if nobody has chosen.

        A look at one batch must not take one rank ahead of the others, or use up a restored
        position. But a loop that is made of such looks must not get the same batch for ever.
        """
        turn = self._turn
        if turn and turn.was_steered and not (turn.finished or turn.taken()):
            self._restored = turn.start if turn.was_restored else None
            return turn.start
        if turn and turn.is_a_look() and (order.world_size > 1 or turn.was_restored):
            looks = self._looks + turn.taken()
            if looks <= MAX_LOOKS or (order.world_size > 1 and not order.shuffle):
                self._looks, self._restored = looks, turn.start if turn.was_restored else None
                return turn.start
            if order.world_size > 1:
                raise RuntimeError(
                    f"{OPERATION}: next(iter(loader)) has given the same batch {looks} times. In a "
                    "sharded loader it starts no new epoch, which would put the ranks out of step. "
                    "Keep one iterator and call next() on that, or call set_epoch() before each."
                )
        self._looks = 0
        return Position(self.epoch() + 1, 0)

    def resume(self, turn: Turn) -> None:
        """Raises, unless the turn's run broke and another can go on from there."""
        self.context.counters.read()
        with self._lock:
            _end_daemon_at_exit()
            old = turn.run
            if turn.ended_by and not self.closed:
                raise RuntimeError(
                    f"{OPERATION}: this iterator was ended by {turn.ended_by}. Use one loop at a "
                    "time, or one loader for each."
                ) from None
            if not old.feed.stopped:
                return  # another thread has done it
            if self.closed or lifetime.exiting or not old.broken:
                raise closed_error(OPERATION) from None
            start = old.position()
            run = self._start(old.feed.context, old.order, start)
            run.open(start.epoch, self._staff.persistent)
            self._chosen_at -= old.delivered()
            turn.first -= old.delivered()
            turn.run = run

    def leave(self, turn: Turn) -> None:
        """The turn's iterator has finished, or has been dropped.

        The collector may drop an ended one at any moment, even while the next is being started.
        """
        turn.dropped = True
        if self._pid == os.getpid() and not self._staff.persistent and not turn.ended_by:
            with self._lock:
                if not turn.ended_by:
                    self._halt()
                    self._dismiss()

    def release(self, context: PipelineContext) -> None:
        if self._pid == os.getpid():
            with self._lock:
                if self._turn and self._turn.run.feed.context is context:
                    self._turn.run.broken = False
                    self._halt()
                    self._dismiss()
            self._await_leavers()

    def close(self, wait: bool) -> None:
        self.closed = True
        if self._pid != os.getpid():
            return
        with self._lock:
            self._halt()
            self._dismiss()
            self._demand = None
        if wait:
            self._await_leavers()

    def _await_leavers(self) -> None:
        for kind, patience in (
            (WorkerProcesses, STOP_TIMEOUT_S + _KILLING_S),
            (Feed, STOP_TIMEOUT_S),
        ):
            joins = [each.join for each in self._leaving if isinstance(each, kind)]
            lifetime.join_all(joins, patience)

    def _see_off(self, leaver: Feed | WorkerProcesses) -> None:
        self._leaving = [each for each in {*self._leaving, leaver} if not each.join(0)]

    def _end_turn(self, reason: str) -> None:
        if self._turn:
            self._turn.ended_by = self._turn.ended_by or reason

    def _halt(self) -> None:
        """Also finishes a halt that Ctrl-C cut short."""
        if self._turn:
            demand = _native.Demand(self._turn.run.feed.lane)
            self._demand = demand if demand.bytes else self._demand
            self._turn.run.stop()
            self._see_off(self._turn.run.feed)

    def _dismiss(self) -> None:
        if self._processes:
            self._processes.dismiss(STOP_TIMEOUT_S)
            self._see_off(self._processes)
            self._processes = None

    def _start(self, context: PipelineContext, order: Order, start: Position) -> Run:
        self._halt()
        mode, count = self._staff.mode, self._staff.count
        if mode == "native" and (source := native_source(self._recipe.dataset)):
            return Run.natively(context, order, start, source, count)
        if mode == "native" and (images := image_source(self._recipe.dataset)):
            return Run.of_images(context, order, start, images, count, self._recipe.skips)
        if mode in ("native", "thread") or count == 0:
            # A dataset that is given one thread may not bear two.
            while count <= 1 and self._turn and not self._turn.run.feed.join(0.05):
                if self.closed:
                    raise closed_error(OPERATION)
            return Run.in_threads(context, order, start, self._recipe, count)

        routing = context.placement.routing()
        terms = routing, context.keep.paths, order.length
        if not self._staff.persistent or self._employed_for != terms:
            self._dismiss()
        if self._processes is None or self._processes.dismissed:
            if context.counters.read()["batches"]:  # the new workers' first is not the first
                context.keep.waive()
            job = Job(self._recipe, routing, context.keep)
            context = multiprocessing.get_context(mode)
            self._processes = WorkerProcesses(OPERATION, context, count, job)
            self._employed_for = terms
        return Run.in_processes(context, order, start, self._processes)


def _end_daemon_at_exit() -> None:
    if lifetime.exiting and threading.current_thread().daemon:
        raise SystemExit from None  # ends the thread without a traceback


class _Iterator:
    """One epoch, as the user holds it."""

    __slots__ = ("_epochs", "_turn")

    def __init__(self, epochs: LoaderState, turn: Turn) -> None:
        self._epochs, self._turn = epochs, turn

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "_turn"):
            self._epochs.leave(self._turn)

    def __iter__(self) -> "_Iterator":
        return self

    def __len__(self) -> int:
        return self._turn.run.order.batches(self._turn.start)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        turn = self._turn
        while not turn.finished:
            try:
                if turn.ended_by is None:
                    return turn.run.take()
            except StopIteration:
                turn.finished = True
                self._epochs.leave(turn)
                break
            except Ended:
                pass
            self._epochs.resume(turn)
        raise StopIteration
