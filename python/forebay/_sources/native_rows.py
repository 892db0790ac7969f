"""Rows of arrays, as native threads gather them."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._frameworks import load, numpy_adapter, owner_of
from .._frameworks.base import Array
from .memory_rows import rows_in_memory
from .npy import NpyFile
from .source import Gather

OPERATION = "Arrays"

Column: TypeAlias = Array  # a NumPy array, a tensor or an NpyFile
Nester = Callable[[Sequence[object]], object]  # makes a sample or a batch of its leaves


class NativeRows:
    """The `NativeSource` for some columns, each of which may come in several parts."""

    shares_batches = False

    def __init__(
        self,
        parts: Sequence[Sequence[Column]],
        numbers: NDArray[np.int64] | None,
        nest: Nester,
        kinds: Sequence[str] | str,
        is_stale: Callable[[], bool],
    ) -> None:
        """`numbers` are each sample's row. `kinds` are what the leaves are delivered as: one
        framework for all, or each one's own if any was converted to NumPy."""
        self._rows = tuple(_join(column, numbers) for column in zip(*parts, strict=True))
        # As they are now, like the rows: the user may reshape an array in place.
        self._forms = [(owner_of(type(a)), a.dtype, tuple(a.shape[1:])) for a in parts[0]]
        self._nest, self._kinds, self.is_stale = nest, kinds, is_stale

    def example(self, count: int) -> object:
        leaves: list[Array] = []
        for owner, dtype, row_shape in self._forms:
            shape = (count, *row_shape)
            if "torch" in (owner, self._kinds):
                torch = load("torch")
                dtype = torch.dtype_named(load(owner).dtype_name(dtype))
                leaves.append(torch.empty((), dtype, None, False)[0].expand(shape))
            else:
                leaves.append(np.broadcast_to(np.zeros((), dtype), shape))
        if self._kinds and not isinstance(self._kinds, str):
            leaves = list(map(numpy_adapter.standing_for, self._kinds, leaves))
        return self._nest(leaves)

    def gather(
        self,
        lane: _native.Lane,
        sampler: _native.KeyedSampler | _native.QueuedSampler,
        threads: int,
        to_device: list[bool],
        skips: bool,
    ) -> Gather:
        return _RowGather(_native.Gatherer(lane, self._rows, to_device, sampler, threads))


class _RowGather(Gather):
    def __init__(self, gatherer: _native.Gatherer) -> None:
        self.help, self.stop = gatherer.help, gatherer.stop  # type: ignore[method-assign]


def _join(parts: Sequence[Column], numbers: NDArray[np.int64] | None) -> _native.Rows:
    each = tuple(p._rows if type(p) is NpyFile else rows_in_memory(OPERATION, p) for p in parts)
    rows = each[0] if len(each) == 1 else _native.Rows.joined(OPERATION, each)
    return rows if numbers is None else rows.picked(OPERATION, numbers)
