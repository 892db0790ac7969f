"""Makes one batch as torch would, in the caller's thread or in a worker."""

import itertools
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from ... import _native
from ..._base import errors
from ..._collate.collator import Collator, Memo, Packing, Writer
from ..._frameworks import torch_private
from ..._frameworks.deferred_rows import DeferredRows
from ..._pipeline.context import PipelineContext
from ..._pipeline.workers import child
from ..._table.source import deferring
from ..._transfer.batch import BatchError, BatchSpec, BatchWarning, LocalPacking, Packed
from ..._transfer.plan import TransferPlan
from ..._transfer.routing import Routing
from ..._transfer.serialize import END_MESSAGE, Serializer, Unpicklable, error_message
from ..._tree.keep_on_host import KeepOnHost
from ..._tree.walker import flatten, unflatten
from . import OPERATION, tensor_datasets
from .rules import TorchRules, readable

_NOTHING: Any = object()
_MAX_EXPECTED = 4096  # of an iterable's samples; its batch size may stand for "all of them"


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    collate: Callable[[Any], Any]
    is_iterable: bool
    batched: bool
    drop_last: bool

    def find_tensors(self) -> tensor_datasets.Tensors | None:
        """If batches are just their rows."""
        is_plain = self.batched and self.collate is default_collate and not self.is_iterable
        return tensor_datasets.recognise(self.dataset) if is_plain else None

    def open(self) -> Iterator[Any] | None:
        return iter(self.dataset) if self.is_iterable else None


class Fetcher:
    """A task is a batch's indices, one index, or for an iterable the number of samples."""

    def __init__(
        self,
        recipe: Recipe,
        writer: Writer,
        packing: Packing,
        irregular: Packing | None = None,
        memo: Memo | None = None,
    ) -> None:
        self._recipe, self._writer, self._packing = recipe, writer, irregular or packing
        streams = recipe.batched and recipe.collate is default_collate
        self._streams = streams and torch_private.knows_collation()
        self._collator = Collator(writer, packing, TorchRules(), irregular=irregular, memo=memo)
        self._samples: Iterator[Any] = iter(())
        self._ended = False
        self.culprit: Any = _NOTHING  # the index of the sample that raised
        self.tensors: tensor_datasets.Tensors | None = None  # if nothing can change the dataset

    def start_epoch(self, samples: Iterator[Any] | None) -> None:
        if samples is not None:
            self._samples, self._ended = samples, False

    def release(self) -> None:
        self._collator.release()

    def fetch(self, task: Any) -> Packed | None:
        """None at an iterable's end."""
        self.culprit = _NOTHING
        try:
            return self._from_iterable(task) if self._recipe.is_iterable else self._from_map(task)
        except _Short:
            return None
        except StopIteration as error:
            if self._recipe.is_iterable:
                return None
            raise _stopped(f"the batch of {task!r:.200}") from error

    def _from_map(self, task: Any) -> Packed:
        if not self._recipe.batched:
            return self._pack(next(self._indexed([task])))
        if self.tensors is not None and (rows := self.tensors.select(task)):
            return self._packing.pack(rows, ())
        dataset = self._recipe.dataset
        if getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(task)
            if not (self._streams and type(samples) is list):
                return self._pack(samples)
            names = task if type(task) is list and len(task) == len(samples) else ()
            return self._collate(samples, len(samples), names) or self._pack([])
        if not self._streams:
            return self._pack(list(self._indexed(task)))
        names = task if type(task) is list else list(task)
        return self._collate(self._indexed(names), len(names), names) or self._pack([])

    def _indexed(self, indices: Any) -> Iterator[Any]:
        dataset = self._recipe.dataset
        for index in indices:
            try:
                sample = dataset[index]
            except StopIteration as error:
                raise _stopped(f"sample {index!r}") from error
            except Exception:
                self.culprit = index
                raise
            yield sample

    def _from_iterable(self, count: int) -> Packed | None:
        if self._ended:
            return None
        if not self._recipe.batched:
            return self._pack(next(self._samples))
        if self._streams:
            return self._collate(self._next_samples(count), min(count, _MAX_EXPECTED), ())
        return self._pack(list(self._next_samples(count)))

    def _next_samples(self, count: int) -> Iterator[Any]:
        taken = 0
        for sample in itertools.islice(map(next, itertools.repeat(self._samples)), count):
            taken += 1
            yield sample
        self._ended = taken < count
        if self._ended and (taken == 0 or self._recipe.drop_last):
            raise _Short

    def _collate(self, samples: Any, count: int, names: Sequence[Any]) -> Packed | None:
        try:
            return self._collator.collate(samples, count, names, [])
        except Exception:
            for _ in samples:  # torch has loaded the whole batch by the time it collates
                pass
            raise

    def _pack(self, data: Any) -> Packed:
        collate = self._recipe.collate
        _native.begin_collation(self._writer)
        try:
            batch = collate(data)
        except ValueError:
            if collate is not default_convert:
                raise
            arrays, tree = flatten(OPERATION, data)
            batch = collate(unflatten(tree, map(readable, arrays)))
        if collate is default_convert:
            batch = _change_rows(batch, lambda rows: rows.as_kind("torch"))
        return self._packing.pack(batch, ())


def _change_rows(batch: Any, change: Callable[[DeferredRows], Any]) -> Any:
    """The same object, unless it has deferred rows."""
    if not deferring:
        return batch
    try:
        arrays, tree = flatten(OPERATION, batch)
    except ValueError:  # cyclic or vast, which torch allows
        return batch
    if not any(isinstance(each, DeferredRows) for each in arrays):
        return batch
    return unflatten(tree, (change(a) if isinstance(a, DeferredRows) else a for a in arrays))


class _Short(Exception):  # noqa: N818
    """An iterable has ended without a batch to deliver."""


def _stopped(what: str) -> RuntimeError:
    return RuntimeError(
        f"{OPERATION}: {what} raised StopIteration, which would end the epoch early and in "
        "silence. Look for a next() that has run out."
    )


class _AsItIs:
    """For a batch that is made inside `next()` and stays where it is."""

    all_to_gpu = False

    def __init__(self, context: PipelineContext) -> None:
        self._route = TransferPlan(context.placement)

    def pack(self, batch: Any, warnings: Sequence[BatchWarning]) -> Packed:
        batch = _change_rows(batch, DeferredRows.gather)
        return [], [], BatchSpec(self._route, (None, batch, (), []), warnings)


class LocalMaker:
    """For the loader's own process. With `moves`, every array of a batch goes through the lane."""

    def __init__(
        self,
        recipe: Recipe,
        context: PipelineContext,
        moves: bool,
        tasks: dict[int, Any],
        writer: Writer,
        memo: Memo,
    ) -> None:
        packing = LocalPacking(OPERATION, context.placement, context.keep)
        self.fetcher = Fetcher(recipe, writer, packing, None if moves else _AsItIs(context), memo)
        self.release = self.fetcher.release
        self._tasks = tasks

    def make_for(self, ticket: int) -> Packed:
        return self.fetcher.fetch(self._tasks[ticket]) or ([], [], BatchError("end"))


@dataclass(frozen=True)
class Job:
    """What a worker process does. A task's text is its epoch's number and the task, pickled."""

    recipe: Recipe
    count: int
    base_seed: int
    init: Callable[[int], object] | None
    routing: Routing | None
    keep: KeepOnHost

    def start(self, link: _native.WorkerClient, number: int) -> child.Handler:
        return _Worker(self, link, number).handle


class _Worker:
    def __init__(self, job: Job, link: _native.WorkerClient, number: int) -> None:
        self._link, self._number, self._recipe = link, number, job.recipe
        seed = job.base_seed + number
        random.seed(seed)
        torch.manual_seed(seed)
        entropy = [number, job.base_seed & 0xFFFFFFFF, job.base_seed >> 32, 0]
        np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
        torch_private.set_worker_info(number, job.count, seed, job.recipe.dataset)
        job.keep.insists = number == 0  # which makes the first batch; later ones may lack a leaf
        self._fetcher = Fetcher(job.recipe, link, Serializer(OPERATION, job.routing, job.keep))
        self._epoch: int | None = None
        self._failure: bytes | None = None
        try:
            if job.init is not None:
                job.init(number)
            self._fetcher.tensors = job.recipe.find_tensors()
        except Exception as error:
            self._failure = self._describe(error)

    def handle(self, _ticket: int, text: bytes, _brief: bytes | None) -> None:
        try:
            if self._failure:
                return self._link.put([], [], self._failure)
            epoch, task = pickle.loads(text)
            if epoch != self._epoch:
                self._fetcher.start_epoch(self._recipe.open())
                self._epoch = epoch
            return self._link.put(*(self._fetcher.fetch(task) or ([], [], END_MESSAGE)))
        except Unpicklable as failure:
            advice = f", sending {failure.part}. What a worker makes must pickle"
            return self._link.put([], [], self._describe(failure.__cause__ or failure, advice))
        except Exception as error:
            return self._link.put([], [], self._describe(error))
        finally:
            self._fetcher.release()

    def _describe(self, error: BaseException, more: str = "") -> bytes:
        culprit = self._fetcher.culprit
        more += "" if culprit is _NOTHING else f". It was loading sample {culprit!r:.200}"
        message = (
            f"Caught {type(error).__name__} in DataLoader worker process {self._number}{more}.\n"
            f"Original {errors.history(error)}"
        )
        return error_message(type(error), message, error.__cause__)
