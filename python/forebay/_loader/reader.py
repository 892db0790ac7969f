"""Makes a `Loader`'s batches from a Python dataset, in whichever thread or process."""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._base import errors
from .._base.errors import closed_error
from .._collate.collator import Packing, Writer
from .._collate.padding import Padding
from .._collate.rules import LoaderCollator
from .._collate.samples import take_samples
from .._pipeline.context import PipelineContext
from .._pipeline.executor import MAX_SKIP_WARNINGS
from .._sampling.order import OPERATION
from .._transfer.batch import BatchWarning, LocalPacking, Packed
from .._transfer.serialize import Unpicklable, pickles


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    collate: Callable[[list[Any]], Any] | None
    padding: Padding | None
    skips: bool


class Maker:
    """For one producer."""

    def __init__(self, recipe: Recipe, writer: Writer, packing: Packing) -> None:
        self._recipe, self._writer, self._packing = recipe, writer, packing
        self._collator = LoaderCollator(OPERATION, writer, packing, recipe.padding)
        self.dismissed = False  # no further sample is wanted

    def release(self) -> None:
        """For when the batch has been put, or has failed."""
        self._collator.release()

    def make(self, indices: list[int]) -> Packed:
        """Takes the samples that it skips out of `indices`."""
        warnings: list[BatchWarning] = []
        dataset, collate = self._recipe.dataset, self._recipe.collate
        samples: Any = self._fetch(indices, warnings)
        if type(dataset) in (list, tuple) and max(indices) < len(dataset):
            samples = _pick(dataset, indices)  # they exist, so none is refilled
        try:
            if collate is None:
                packed = self._collator.collate(samples, len(indices), indices, warnings)
                assert packed is not None
                return packed
            samples = samples if type(samples) is list else take_samples(samples)
            _native.begin_collation(self._writer)
            try:
                batch = collate(samples)
            except Exception as error:
                raise _failed(f"collating {_listing(indices)}", error) from error
            return self._packing.pack(batch, warnings)
        except Unpicklable as failure:
            found = (i for i, each in zip(indices, samples, strict=False) if not pickles(each))
            culprit = next(found, None)
            cause = failure.__cause__ or failure
            raise _failed(
                f"sending {failure.part} of {_listing(indices if culprit is None else [culprit])}",
                cause,
                ' What a worker process makes must pickle; or pass mode="thread".',
            ) from cause

    def _fetch(self, indices: list[int], warnings: list[BatchWarning]) -> Iterator[Any]:
        dataset, wanted = self._recipe.dataset, indices[:]
        if self._recipe.skips:
            indices.clear()
        for place, index in enumerate(wanted, 1):
            if self.dismissed:
                raise closed_error(OPERATION)
            try:
                held = [dataset[index]]
            except Exception as error:
                if not self._recipe.skips:
                    raise sample_failed(index, error) from error
                warnings.append(skipped(index, error))
                if not indices and place == len(wanted):
                    raise batch_failed(index, error, warnings)  # noqa: B904 (it has its cause)
            else:
                if self._recipe.skips:
                    indices.append(index)
                yield held.pop()  # a reference kept here would make it look shared


def _pick(samples: Sequence[Any], indices: list[int]) -> list[Any]:
    """In one tight loop, whose cache misses overlap."""
    picked = operator.itemgetter(*indices)(samples)
    return list(picked) if len(indices) > 1 else [picked]


def sample_failed(index: int, error: BaseException) -> BaseException:
    return _failed(f"sample {index}", error)


class EmptyBatch(Exception):  # noqa: N818
    """The cause of the error for a batch whose every sample was skipped, which may be left out.

    Its arguments are how many they were, and the warnings for the first.
    """

    def warnings(self) -> list[BatchWarning]:
        count, first = self.args
        return [*first, *first[-1:] * (count - len(first))]


def batch_failed(
    last: int, error: BaseException, warnings: Sequence[BatchWarning]
) -> BaseException:
    whole = " Every sample of its batch failed, so there is nothing to deliver."
    failure = _failed(f"sample {last}", error, whole)
    failure.__cause__ = EmptyBatch(len(warnings), warnings[:MAX_SKIP_WARNINGS])
    failure.__cause__.__cause__ = error
    return failure


def skipped(index: int, error: BaseException) -> BatchWarning:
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
        self,
        recipe: Recipe,
        schedule: _native.KeyedSampler,
        context: PipelineContext,
        writer: Writer,
    ) -> None:
        self._schedule, self._keep = schedule, copy.copy(context.keep)
        super().__init__(recipe, writer, LocalPacking(OPERATION, context.placement, self._keep))

    def make_for(self, ticket: int) -> Packed:
        self._keep.insists = ticket == 0
        return self.make(self._schedule.task(ticket)[1])


class LocalMakers:
    """Those of one feed's threads."""

    def __init__(
        self, recipe: Recipe, schedule: _native.KeyedSampler, context: PipelineContext
    ) -> None:
        self._terms = recipe, schedule, context
        self._makers: list[LocalMaker] = []

    def equip(self, writer: Writer) -> LocalMaker:
        maker = LocalMaker(*self._terms, writer)
        self._makers.append(maker)
        return maker

    def dismiss(self) -> None:
        for maker in self._makers:
            maker.dismissed = True
