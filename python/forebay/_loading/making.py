"""Makes a `Loader`'s batches from a Python dataset, in whichever thread or process."""

import copy
import operator
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _native
from .._batch import LocalPacking, Packed, Remark
from .._collate.collator import Outlet, Packing
from .._collate.padding import Padding
from .._collate.rules import LoaderCollator
from .._delivery import Delivery
from .._frameworks import load
from .._keep import KeepOnHost
from .._receiver import closed_error
from .._routing import Routing
from .._workers import child, errors
from .._workers.shipping import Shipper, Unpicklable, error_note, pickles
from .order import OPERATION


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    collate: Callable[[list[Any]], Any] | None
    padding: Padding | None
    skips: bool


class Maker:
    """For one producer."""

    def __init__(self, recipe: Recipe, outlet: Outlet, packing: Packing) -> None:
        self._recipe, self._outlet, self._packing = recipe, outlet, packing
        self._collator = LoaderCollator(OPERATION, outlet, packing, recipe.padding)
        self.dismissed = False  # no further sample is wanted

    def release(self) -> None:
        """For when the batch has been put, or has failed."""
        self._collator.release()

    def make(self, indices: list[int]) -> Packed:
        """Takes the samples that it skips out of `indices`."""
        remarks: list[Remark] = []
        dataset, collate = self._recipe.dataset, self._recipe.collate
        samples: Any = self._fetch(indices, remarks)
        if type(dataset) in (list, tuple) and max(indices) < len(dataset):
            samples = _pick(dataset, indices)  # they exist, so none is refilled
        try:
            if collate is None:
                packed = self._collator.collate(samples, len(indices), indices, remarks)
                assert packed is not None
                return packed
            samples = list(samples)
            _native.begin_collation(self._outlet)
            try:
                batch = collate(samples)
            except Exception as error:
                raise _failed(f"collating {_listing(indices)}", error) from error
            return self._packing.pack(batch, remarks)
        except Unpicklable as failure:
            found = (i for i, each in zip(indices, samples, strict=False) if not pickles(each))
            culprit = next(found, None)
            cause = failure.__cause__ or failure
            raise _failed(
                f"sending {failure.part} of {_listing(indices if culprit is None else [culprit])}",
                cause,
                ' What a worker process makes must pickle; or pass mode="thread".',
            ) from cause

    def _fetch(self, indices: list[int], remarks: list[Remark]) -> Iterator[Any]:
        dataset = self._recipe.dataset
        for index in indices[:]:
            if self.dismissed:
                raise closed_error(OPERATION)
            try:
                sample = dataset[index]
            except Exception as error:
                if not self._recipe.skips:
                    raise sample_failed(index, error) from error
                if len(indices) == 1:
                    raise batch_failed(index, error) from error
                indices.remove(index)
                remarks.append(skipped(index, error))
            else:
                yield sample


def _pick(samples: Sequence[Any], indices: list[int]) -> list[Any]:
    """In one tight loop, whose cache misses overlap."""
    picked = operator.itemgetter(*indices)(samples)
    return list(picked) if len(indices) > 1 else [picked]


def sample_failed(index: int, error: BaseException) -> BaseException:
    return _failed(f"sample {index}", error)


def batch_failed(last: int, error: BaseException) -> BaseException:
    whole = " Every sample of its batch failed, so there is nothing to deliver."
    return _failed(f"sample {last}", error, whole)


def skipped(index: int, error: BaseException) -> Remark:
    return "skip", f"{OPERATION}: skipped sample {index}, which raised {errors.summary(error)}"


def _failed(what: str, error: BaseException, advice: str = "") -> BaseException:
    message = f"{OPERATION}: {what} failed with {errors.summary(error).rstrip('.')}.{advice}"
    return errors.retold_nearly(type(error), message)


def _listing(indices: list[int]) -> str:
    shown = ", ".join(map(str, indices[:16])) + ", ..." * (len(indices) > 16)
    return f"sample {shown}" if len(indices) == 1 else f"samples {shown}"


class LocalMaker(Maker):
    """For a thread of the loader's own process."""

    def __init__(
        self, recipe: Recipe, schedule: _native.Schedule, delivery: Delivery, outlet: Outlet
    ) -> None:
        self._schedule, self._keep = schedule, copy.copy(delivery.keep)
        super().__init__(recipe, outlet, LocalPacking(OPERATION, delivery.placement, self._keep))

    def make_for(self, ticket: int) -> Packed:
        self._keep.insists = ticket == 0
        return self.make(self._schedule.task(ticket)[1])


class LocalMakers:
    """Those of one feed's threads."""

    def __init__(self, recipe: Recipe, schedule: _native.Schedule, delivery: Delivery) -> None:
        self._terms = recipe, schedule, delivery
        self._makers: list[LocalMaker] = []

    def equip(self, outlet: Outlet) -> LocalMaker:
        maker = LocalMaker(*self._terms, outlet)
        self._makers.append(maker)
        return maker

    def dismiss(self) -> None:
        for maker in self._makers:
            maker.dismissed = True


@dataclass(frozen=True)
class Job:
    """What a worker process does. The brief is an Order and a Position."""

    recipe: Recipe
    routing: Routing
    keep: KeepOnHost

    def start(self, link: _native.Link, number: int) -> child.Handler:
        return _Worker(self, link, number).handle


class _Worker:
    def __init__(self, job: Job, link: _native.Link, number: int) -> None:
        self._link, self._number, self._keep = link, number, job.keep
        self._maker = Maker(job.recipe, link, Shipper(OPERATION, job.routing, job.keep))
        self._set_epoch = getattr(job.recipe.dataset, "set_epoch", None)
        self._epoch: int | None = None
        self._seed_torch: Callable[[int], object] | None = None
        self._meet_torch()

    def _meet_torch(self) -> bool:
        if sys.modules.get("torch") is None:
            return False
        child.prepare_torch()
        adapter: Any = load("torch")
        self._seed_torch = adapter.seeder()
        return True

    def handle(self, ticket: int, _text: bytes, brief: bytes | None) -> None:
        if brief is not None:
            order, start = pickle.loads(brief)
            self._schedule = order.schedule(start)
        try:
            packed = self._make(ticket)
            if self._seed_torch is None and self._meet_torch():
                packed = self._make(ticket)  # the dataset imported torch, too late to be seeded
            self._link.put(*packed)
        except Exception as error:
            original = error.__cause__ or error
            told = error.args[0] if error.args and isinstance(error.args[0], str) else error
            message = f"{told}\n\nIn worker {self._number}:\n{errors.history(original)}"
            self._link.put([], [], error_note(type(error), message, error.__cause__))
        finally:
            self._maker.release()

    def _make(self, ticket: int) -> Packed:
        epoch, indices, (for_python, for_numpy, for_torch) = self._schedule.task(ticket)
        if self._set_epoch and epoch != self._epoch:
            self._set_epoch(epoch)
            self._epoch = epoch
        self._keep.insists = ticket == 0
        random.seed(for_python)
        np.random.seed(for_numpy)
        if self._seed_torch:
            self._seed_torch(for_torch)
        return self._maker.make(indices)
