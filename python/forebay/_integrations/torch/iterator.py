"""What `iter(loader)` returns: it owns the workers, and with `persistent_workers` every pass."""

import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from ... import _native
from ..._base import ctrl_c, lifetime
from ..._base.errors import closed_error
from ..._pipeline.context import PipelineContext
from ..._pipeline.executor import count_threads
from ..._pipeline.processes import WorkerTimeout
from ..._pipeline.workers import generators
from ..._pipeline.workers.processes import WorkerProcesses
from ..._transfer.batch import BatchError
from . import OPERATION, samplers
from .epoch import Epoch
from .fetching import Job, Recipe
from .formats import Saved
from .passes import Pass, Stale
from .staff import InProcess, InWorkers, Natively, Staff
from .stream import StreamEpoch
from .tensor_datasets import Tensors

if TYPE_CHECKING:
    from .state import LoaderState

STOP_TIMEOUT_S = 5.0  # for a worker to finish its batch, as torch gives it
SHORT_TIMEOUT_S = 0.5  # after Ctrl-C or a timeout, when one may well be stuck


class LoaderIterator:
    """It takes the loader's settings once, and does not keep the loader alive.

    With `moves`, batches go where the delivery says; otherwise they stay as they are made.
    """

    def __init__(
        self,
        loader: Any,
        loader_state: "LoaderState",
        context: PipelineContext,
        moves: bool,
        pins: bool,
    ):
        self.context = context
        self._pid = os.getpid()
        self._state, self._moves, self._pins = loader_state, moves, pins
        self._pass: Pass | None = None
        self._processes: WorkerProcesses | None = None
        self._snapshot: Tensors | None = None  # which stands for the workers' own
        self._replacing = threading.Lock()
        self._workers: list[Any] = []  # torch's name, by which training scripts watch them
        self._closed = False
        self._patience = STOP_TIMEOUT_S
        self._count: int = loader.num_workers
        self._timeout = loader.timeout
        if self._count == 0 and self._timeout != 0:
            raise AssertionError(f"{OPERATION}: timeout needs workers, and num_workers is 0.")
        if self._count < 0 or (self._count and (loader.prefetch_factor or 0) <= 0):
            raise AssertionError(
                f"{OPERATION}: prefetch_factor must be greater than 0 with workers; it is "
                f"{loader.prefetch_factor}, and num_workers is {self._count}."
            )
        self._window = self._count and min(self._count * loader.prefetch_factor, _native.MAX_DEPTH)
        batched, is_iterable = (
            loader.batch_sampler is not None,
            isinstance(loader.dataset, IterableDataset),
        )
        self._recipe = Recipe(
            loader.dataset, loader.collate_fn, is_iterable, batched, loader.drop_last
        )
        self._sampler = loader.batch_sampler if batched else loader.sampler
        self._generator, self._init = loader.generator, loader.worker_init_fn
        self._context = loader.multiprocessing_context
        self._in_order = loader.in_order
        self._persistent = loader.persistent_workers and self._count > 0
        self._base_seed: int | None = None
        self._epochs = 0
        self._promised: int | None = None  # the length that an iterable dataset claimed
        self._yielded = 0

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "_patience"):
            self.close()

    @property
    def can_go_on(self) -> bool:
        """To another epoch, with the same workers."""
        return self._pid == os.getpid() and not self._closed

    def _reset(self, _loader: object = None, _first_iter: bool = False) -> None:
        """Begins an epoch. It is torch's name, which its loader and others' wrappers call."""
        if self._state.closed:
            raise closed_error(OPERATION)
        self._promised, self._yielded = self._state.promised_length, 0
        running = self._begin(self._state.saved)
        try:
            goes_on = not isinstance(running.epoch, StreamEpoch) or running.epoch.catch_up(running)
        except BaseException as error:
            self.close()
            self._explain(running, error)
            raise
        if not goes_on:
            if not self._persistent:
                self.close()
                self._base_seed = None
            self._begin(None)
        self._state.saved = None

    def _begin(self, saved: Saved | None) -> Pass:
        self._end_pass()
        if self._closed:  # new workers must not repeat the old ones' random numbers
            self._closed, self._processes = False, None
            self._base_seed = None if self._count else self._base_seed
        recipe = self._recipe
        epoch: Epoch | StreamEpoch
        if recipe.is_iterable:
            batches = self._sampler if recipe.batched else None
            epoch = StreamEpoch(
                recipe.dataset, batches, self._generator, self._count, self._in_order
            )
        else:
            epoch = Epoch(self._sampler, self._generator)
        if saved is not None and self._persistent and self._base_seed is None:
            self._base_seed = saved["base_seed"] // 2  # the unbroken run would draw none
        epoch.begin(self._count > 0, self._base_seed, saved)
        if self._processes is None:
            self._base_seed = epoch.base_seed
        self._epochs += 1
        running = self._start_pass(epoch)
        # On resuming, Lightning calls the sampler's set_epoch only after iter().
        if saved is None or not samplers.can_set_epoch(self._sampler):
            running.top_up()
        return running

    def _start_pass(self, epoch: Epoch | StreamEpoch) -> Pass:
        with ctrl_c.deferred():  # until the threads that start here have an owner
            staff = self._hire(epoch)
            in_order = self._in_order or not isinstance(staff, InWorkers)
            pinning = self._state.pinning_counters() if self._pins else None
            self._state.latest = self._pass = Pass(staff, epoch, self._window, in_order, pinning)
        return self._pass

    def _replace(self, stale: Pass) -> None:
        with self._replacing, ctrl_c.deferred():
            latest = self._state.latest
            if stale.give_way():
                self._start_pass(stale.epoch)
                if latest is not stale:
                    self._state.latest = latest

    def _hire(self, epoch: Epoch | StreamEpoch) -> Staff:
        recipe, context, arrays = self._recipe, self.context, epoch.in_arrays
        if (tensors := self._tensors_to_gather()) is not None:
            return Natively(recipe, tensors, context, self._count, self._window or None)
        if self._count == 0:
            moves = self._moves or count_threads(context, 0) > 0
            return InProcess(recipe, context, moves, arrays, self._state.memo(context, moves))
        if self._processes is None:
            self._warn_of_generators()
            routing = context.placement.routing() if self._moves else None
            job = Job(recipe, self._count, epoch.base_seed, self._init, routing, context.keep)
            context = self._context or multiprocessing.get_context()
            self._processes = WorkerProcesses(OPERATION, context, self._count, job)
            self._workers = self._processes.processes
        return InWorkers(
            self._processes,
            context,
            self._window,
            self._in_order,
            self._timeout,
            self._epochs,
            arrays,
        )

    def _tensors_to_gather(self) -> Tensors | None:
        if self._count == 0:
            return self._recipe.find_tensors()
        has_started = self._processes is not None or self._snapshot is not None
        if not (has_started or self._init) and (tensors := self._recipe.find_tensors()):
            context = self._context or multiprocessing.get_context()
            self._snapshot = tensors.snapshot(context.get_start_method() == "fork")
        return self._snapshot

    def _warn_of_generators(self) -> None:
        """Hugging Face's streams share a seed on purpose, and an init function may reseed."""
        library = type(self._recipe.dataset).__module__.partition(".")[0]
        if self._init or library in ("datasets", "accelerate") or self._state.has_warned:
            return
        self._state.has_warned = True
        roots = {"dataset": self._recipe.dataset, "collate_fn": self._recipe.collate}
        if text := generators.warning_about(OPERATION, roots):
            warnings.warn(text, stacklevel=9)

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> Any:
        raise NotImplementedError(f"{OPERATION}: an iterator cannot be pickled.")

    def __next__(self) -> Any:
        while True:
            running = self._pass
            assert running is not None
            try:
                batch = running.take()
                break
            except Stale:
                self._replace(running)
            except StopIteration:
                if self._persistent:
                    self._end_pass()
                else:
                    self.close()
                raise
            except BaseException as error:
                self._explain(running, error)
                raise
        # Python looks for Ctrl-C at a call, which from here on would lose what has been taken.
        if batch.__class__ is BatchError:
            try:
                raise batch.error  # type: ignore[misc]
            finally:
                batch.error = None  # or it would hold this frame, and so the workers, in a cycle
        if self._promised is not None:
            self._yielded += 1
            if self._yielded > self._promised:
                self._warn_of_length()
        return batch

    def _explain(self, running: Pass, error: BaseException) -> None:
        """Raises another error in its place, where there is a better one."""
        if running.failure:
            self._patience = 0
            self.close()
        elif isinstance(error, _native.Closed):
            if lifetime.exiting and threading.current_thread().daemon:
                raise SystemExit from None  # ends the thread without a traceback
        elif isinstance(error, KeyboardInterrupt | WorkerTimeout):
            self._patience = SHORT_TIMEOUT_S
            if isinstance(error, WorkerTimeout):
                raise RuntimeError(
                    f"{OPERATION} timed out after {self._timeout} seconds in which no worker "
                    "finished a batch. Raise timeout, or look for a sample that hangs."
                ) from None

    def _warn_of_length(self) -> None:
        warnings.warn(
            f"Length of IterableDataset {self._recipe.dataset} was reported to be "
            f"{self._promised}(when accessing len(dataloader)), but {self._yielded} samples "
            "have been fetched. For multiprocessing data-loading, this could be because each "
            "worker must take only its own share.",
            stacklevel=3,
        )

    def _end_pass(self) -> None:
        if self._pass is not None:
            if not self._pass.stopped:
                self._state.keep_blocks(self._pass.staff.feed.lane)
            self._pass.stop()  # again, if Ctrl-C cut it short
            if self._state.latest is self._pass:  # its feed holds the workers' sockets
                self._state.latest = self._pass.position()

    def _shutdown_workers(self) -> None:
        """torch's name, by which training scripts end persistent workers."""
        self.close(wait=True)

    def close(self, wait: bool = False) -> None:
        if self._pid != os.getpid():
            return
        self._closed, self._snapshot = True, None
        self._end_pass()
        if self._processes is not None:
            self._processes.dismiss(SHORT_TIMEOUT_S if wait else self._patience)
            if wait:
                self._processes.join(4 * SHORT_TIMEOUT_S)
