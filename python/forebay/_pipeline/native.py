"""Batches gathered from arrays by native threads, and by the consumer's while it would wait."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _native
from .._frameworks import load, numpy_adapter, owner_of
from .._sources.memory_rows import rows_in_memory as rows_in_memory
from .._transfer.batch import BatchError, BatchSpec, BatchWarning, LocalPacking
from .context import PipelineContext
from .executor import Feed, count_threads


class NativeSource:
    """Arrays of numbers, their rows as the gather reads them, and how they make up a batch."""

    def __init__(
        self,
        arrays: Sequence[Any],
        rows: Sequence[_native.Rows],
        nest: Callable[[Sequence[Any]], Any],
        kinds: Sequence[str] = (),
    ) -> None:
        """`kinds` are the arrays' frameworks, if any was converted to NumPy."""
        self.rows = tuple(rows)
        # As they are now, like the rows: the user may reshape an array in place.
        forms = [(owner_of(type(a)), a.dtype, tuple(a.shape[1:])) for a in arrays]
        self.example = functools.partial(_example, forms, kinds, nest)
        self._tensors = [(a, _layout(a)) for a in arrays if owner_of(type(a)) == "torch"]

    def is_in_place(self) -> bool:
        """Whether `rows` still are each tensor's. After a move they are its old bytes."""
        return all(_layout(tensor) == layout for tensor, layout in self._tensors)


def _layout(tensor: Any) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _example(
    forms: Sequence[tuple[str, Any, tuple[int, ...]]],
    kinds: Sequence[str],
    nest: Callable[[Sequence[Any]], Any],
    count: int,
) -> Any:
    """A batch of that many rows, which takes no memory."""
    leaves = []
    for owner, dtype, row_shape in forms:
        shape = (count, *row_shape)
        if owner == "torch":
            leaves.append(load("torch").empty((), dtype, None, False)[0].expand(shape))
        else:
            leaves.append(np.broadcast_to(np.zeros((), dtype), shape))
    if kinds:
        leaves = list(map(numpy_adapter.standing_for, kinds, leaves))
    return nest(leaves)


class Notes:
    """For batches that native threads lay out. `example` gives one of so many rows."""

    def __init__(self, context: PipelineContext, example: Callable[[int], Any]) -> None:
        self._example = example
        self._packing = LocalPacking(context.operation, context.placement, context.keep)
        self._plain: dict[int, BatchSpec] = {}  # by the number of rows
        self.to_device = [mode[1] for mode in self.plain(1).plan.modes]

    def make(self, count: int, warnings: Sequence[BatchWarning]) -> BatchSpec:
        spec: BatchSpec = self._packing.pack(self._example(count), warnings)[2]
        return spec

    def plain(self, count: int) -> BatchSpec:
        return self._plain.get(count) or self._plain.setdefault(count, self.make(count, ()))


class NativeFeed(Feed):
    """`count` gives a ticket's number of rows. None is begun before the lane's limit is raised."""

    def __init__(
        self,
        context: PipelineContext,
        workers: int,
        source: NativeSource,
        order: _native.KeyedSampler | _native.QueuedSampler,
        count: Callable[[int], int],
        depth: int | None = None,
    ) -> None:
        self._source: NativeSource | None = source
        self._notes, self._count = Notes(context, source.example), count
        self._gatherer: _native.Gatherer | None = None
        threads = count_threads(context, workers)
        super().__init__(context, threads, depth)
        self.lane.set_limit(0)
        to_device = self._notes.to_device
        self._gatherer = _native.Gatherer(self.lane, source.rows, to_device, order, threads)

    def can_go_on(self) -> bool:
        source = self._source
        return super().can_go_on() and source is not None and source.is_in_place()

    def _front(self) -> tuple[int, BatchSpec | BatchError]:
        if (gatherer := self._gatherer) is not None:  # or else the lane is closed
            gatherer.help()
        ticket: Any = self.lane.front()
        return ticket, self._peek(ticket)

    def _peek(self, ticket: int) -> BatchSpec:
        return self._notes.plain(self._count(ticket))

    def stop(self) -> None:
        super().stop()
        if (gatherer := self._gatherer) is not None:
            gatherer.stop()
        self._gatherer = self._source = None  # the arrays may be resized or closed again
