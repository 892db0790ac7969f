"""Who makes a pass's batches, and how a task reaches them."""

import pickle
import signal
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import _native
from ..._base.errors import not_an_ending
from ..._collate.collator import Memo
from ..._pipeline.context import PipelineContext
from ..._pipeline.executor import Feed
from ..._pipeline.native import NativeFeed, NativeSource
from ..._pipeline.processes import ProcessFeed
from ..._pipeline.threads import ThreadFeed
from ..._pipeline.workers.processes import WorkerProcesses
from ..._sources.memory_rows import rows_in_memory
from ..._transfer.batch import BatchError
from . import OPERATION
from .fetching import LocalMaker, Recipe
from .tensor_datasets import Tensors


class Staff:
    feed: Feed
    count = 1  # of those that tasks are given to in turn
    is_stale: Callable[[], bool] | None = None  # whether the dataset has changed too much for it

    def send(self, number: int, worker: int, task: Any) -> None:
        """May be repeated."""
        raise NotImplementedError

    def before_wait(self) -> None:
        """The loop has asked for a batch that is not begun. May be repeated."""

    def finish(self, number: int, batch: Any) -> Any:
        """The last word on a batch, on the consumer's thread."""
        return batch

    def forget(self, number: int) -> None:
        pass

    def deaths(self) -> str:
        """A line for each worker that has died, in torch's words, which scripts look for."""
        return ""


def _listed(task: Any, from_array: bool) -> Any:
    return task.tolist() if from_array and type(task) is np.ndarray else task


class InProcess(Staff):
    """The caller's thread or, under `prefetch`, one other."""

    feed: ThreadFeed

    def __init__(
        self, recipe: Recipe, context: PipelineContext, moves: bool, arrays: bool, memo: Memo
    ) -> None:
        self._arrays = arrays
        tasks: dict[int, Any] = {}
        self._tasks = tasks
        samples = recipe.open()

        def equip(writer: _native.BatchWriter) -> LocalMaker:
            maker = LocalMaker(recipe, context, moves, tasks, writer, memo)
            maker.fetcher.start_epoch(samples)
            return maker

        self.feed = ThreadFeed(context, 0, equip)

    def before_wait(self) -> None:
        self.feed.before_wait()

    def send(self, number: int, worker: int, task: Any) -> None:
        kept = task.copy() if self.feed.reads_ahead and type(task) is list else task
        self._tasks[number] = _listed(kept, self._arrays)
        self.feed.lane.set_limit(number + 1)

    def forget(self, number: int) -> None:
        self._tasks.pop(number, None)


class InWorkers(Staff):
    def __init__(
        self,
        processes: WorkerProcesses,
        context: PipelineContext,
        depth: int,
        in_order: bool,
        timeout: float,
        epoch: int,
        arrays: bool,
    ) -> None:
        self.count, self._processes = processes.count, processes
        self.feed = ProcessFeed(context, processes, depth, in_order, timeout or None)
        self._pool, self._epoch, self._arrays = processes.pool, epoch, arrays

    def send(self, number: int, worker: int, task: Any) -> None:
        self._pool.submit(number, worker, pickle.dumps((self._epoch, _listed(task, self._arrays))))

    def deaths(self) -> str:
        return "".join(
            f"\nDataLoader worker (pid {process.pid}) "
            + (
                f"is killed by signal: {signal.strsignal(-status)}."
                if status < 0
                else f"exited unexpectedly with exit code {status}."
            )
            for process in self._processes.processes
            if (status := process.exitcode) is not None
        )


class Natively(Staff):
    """Indices that the gather cannot take are left to torch, which may well refuse them too."""

    def __init__(
        self,
        recipe: Recipe,
        tensors: Tensors,
        context: PipelineContext,
        workers: int,
        depth: int | None,
    ) -> None:
        self._recipe, self._tensors = recipe, tensors
        self._picks = _native.QueuedSampler(len(tensors.tensors[0]))
        self.is_stale = None if workers else tensors.has_changed  # workers have a snapshot
        self._counts: dict[int, int] = {}
        self._refused: dict[int, Any] = {}
        threads = min(workers, max(1, _native.allowance()[0] - 1), 4) if workers else 0
        count = self._counts.__getitem__
        rows = [rows_in_memory(OPERATION, tensor) for tensor in tensors.tensors]
        source = NativeSource(tensors.tensors, rows, list)
        self.feed = NativeFeed(context, threads, source, self._picks, count, depth)

    def send(self, number: int, worker: int, task: Any) -> None:
        rows = self._tensors.rows_for(task)
        if rows is not None and len(rows) and self._picks.put(number, rows):
            self._counts[number] = len(rows)
        else:
            self._picks.put(number, np.empty(0, np.int64))
            self._counts[number] = 0
            self._refused[number] = task.copy() if type(task) is list else task
        self.feed.lane.set_limit(number + 1)

    def finish(self, number: int, batch: Any) -> Any:
        if number not in self._refused:
            return batch
        dataset = self._tensors.dataset
        try:
            leaves = self._recipe.collate([dataset[index] for index in self._refused[number]])
            count = self.feed.context.placement.shares
            if count is None:
                return _beside(batch, leaves)
            parts = zip(*(leaf.tensor_split(count) for leaf in leaves), strict=True)
            return list(map(_beside, batch, parts))
        except Exception as error:
            return BatchError("error", not_an_ending(OPERATION, error))

    def forget(self, number: int) -> None:
        self._counts.pop(number, None)
        self._refused.pop(number, None)


def _beside(empty_leaves: Any, leaves: Any) -> list[Any]:
    return [leaf.to(empty.device) for leaf, empty in zip(leaves, empty_leaves, strict=True)]
