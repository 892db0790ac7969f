"""The native gather under the drop-in, for datasets whose batches are just rows of arrays."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import default_collate

from ... import _native
from ..._base.errors import wrap_stop_iteration
from ..._frameworks import Unsupported, torch_private
from ..._frameworks.numpy_adapter import NUMPY
from ..._frameworks.torch_adapter import TORCH, defaults_to_cpu
from ..._pipeline.context import PipelineContext
from ..._pipeline.executor import Front
from ..._pipeline.native import NativeExecutor
from ..._sampling.sampler import Task
from ..._sources.native_rows import Column
from ..._sources.npy import NpyFile
from ..._sources.rows import RowSource, as_indices
from ..._sources.source import Source
from ..._transfer.batch import BatchError
from ..._tree.types import Nest
from ..._tree.walker import flatten, unflatten
from . import OPERATION

MAX_THREADS = 4
MAX_SNAPSHOT_BYTES = 1 << 30
MAX_SNAPSHOT_SHARE = 1 / 16  # of the machine's memory


def obstacle_in(source: Source) -> str | None:
    """What keeps the gather from giving what `default_collate` makes of its samples."""
    if not isinstance(source, RowSource):
        return (
            "its samples' augmentation must be torch's"
            if source.is_native
            else source.why_not_native
        )
    if not torch_private.knows_collation():
        return "this release of torch collates in a way that Forebay does not know"
    if torch_private.collation_for(tuple) or torch_private.collation_for(dict):
        return "default_collate_fn_map has an entry for the samples' container"
    if not all(_is_just_stacked(array) for part in source.parts for array in part.arrays):
        return "one of its arrays is of a subclass, needs a gradient or has its own collation"
    return None


def _is_just_stacked(array: Column) -> bool:
    if isinstance(array, torch.Tensor):
        is_plain = type(array) is torch.Tensor and TORCH.stacks_plainly(array)
        is_lazy = array.is_conj() or array.is_neg()
        return is_plain and not is_lazy and torch_private.collates_as_stock(torch.Tensor)
    try:
        TORCH.dtype_named(NUMPY.dtype_name(array.dtype))
    except Unsupported:
        return False
    row_type = np.ndarray if len(array.shape) > 1 else array.dtype.type
    is_stock = array.dtype.kind in "fiubc" and torch_private.collates_as_stock(row_type)
    return is_stock and defaults_to_cpu()


class RowExecutor(NativeExecutor):
    """Indices that the gather cannot take are left to torch, which may well refuse them too."""

    takes_arrays = True

    def __init__(
        self, context: PipelineContext, source: RowSource, workers: int, depth: int | None
    ) -> None:
        self._source, self._is_snapshot = source, workers > 0
        self._sampler = _native.QueuedSampler(source.row_count)
        self._counts: dict[int, int] = {}
        self._refused: dict[int, Task] = {}
        rows = source.by_row(_as_collated(source.parts[0].nest), "torch")
        count = self._counts.__getitem__
        super().__init__(context, count_threads(workers), rows, self._sampler, count, depth=depth)

    def submit(self, ticket: int, worker: int, task: Task) -> None:
        rows = _locate(self._source, task[1])
        if rows is not None and len(rows) and self._sampler.put(ticket, rows):
            self._counts[ticket] = len(rows)
        else:
            self._sampler.put(ticket, np.empty(0, np.int64))
            self._counts[ticket], self._refused[ticket] = 0, task[1]
        self.lane.set_limit(ticket + 1)

    def front(self) -> Front:
        ticket, empty = front = super().front()
        if ticket not in self._refused or isinstance(empty, BatchError):
            return front
        try:
            dataset = self._source.dataset
            batch = default_collate([dataset[index] for index in self._refused[ticket]])
            indices, length = as_indices(self._refused[ticket]), self._source.length
            if self._is_snapshot and indices is not None and indices.max() >= length:
                raise IndexError(
                    f"{OPERATION}: index {indices.max()} is out of range, since the dataset had "
                    f"{length} samples when the workers started. To have each epoch see it as it "
                    "is then, pass persistent_workers=False."
                )
            return ticket, _beside(empty, batch, self.context.placement.shares)
        except Exception as error:
            return ticket, BatchError(wrap_stop_iteration(OPERATION, error))

    def pop(self, ticket: int, is_batch: bool) -> None:
        super().pop(ticket, is_batch)
        self._counts.pop(ticket, None)
        self._refused.pop(ticket, None)


def _as_collated(
    nest: Callable[[Sequence[object]], object],
) -> Callable[[Sequence[object]], object]:
    """`default_collate` makes a list of a tuple."""
    return lambda leaves: list(batch) if type(batch := nest(leaves)) is tuple else batch


def _locate(source: RowSource, indices: object) -> np.ndarray | None:
    rows = as_indices(indices)
    return source.locate(rows) if rows is not None and source.is_mapped else rows


def _beside(empty: Nest, batch: object, shares: int | None) -> object:
    """The batch, where the empty one is: on one device, or split among several."""
    leaves, placed = flatten(OPERATION, batch)[0], []
    for share, each in enumerate(empty if shares else [empty]):
        models, tree = flatten(OPERATION, each)
        parts = (leaf.tensor_split(shares)[share] if shares else leaf for leaf in leaves)
        moved = (part.to(model.device) for part, model in zip(parts, models, strict=True))
        placed.append(unflatten(tree, moved))
    return placed if shares else placed[0]


def select(source: RowSource, indices: object) -> object:
    """For a worker: the batch by torch's own gather, or None if that cannot make it."""
    part, rows = source.parts[0], _locate(source, indices)
    are_tensors = all(isinstance(array, torch.Tensor) for array in part.arrays)
    if rows is None or not len(rows) or len(source.parts) > 1 or not are_tensors:
        return None
    try:
        leaves = [t.index_select(0, torch.from_numpy(rows)).contiguous() for t in part.arrays]
    except (IndexError, RuntimeError):
        return None
    return _as_collated(part.nest)(leaves)


def count_threads(workers: int) -> int:
    return min(workers, max(1, _native.resource_limits()[0] - 1), MAX_THREADS)


def to_copy(source: RowSource, forks: bool) -> list[Column] | None:
    """The arrays of which a worker would have its own. None if they are too large to copy."""
    arrays = {id(array): array for part in source.parts for array in part.arrays}
    private = [array for array in arrays.values() if not _is_shared(array, forks)]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    most = min(MAX_SNAPSHOT_BYTES, memory * MAX_SNAPSHOT_SHARE)
    return private if sum(each.nbytes for each in private) <= most else None


def snapshot(source: RowSource, forks: bool) -> RowSource | None:
    """What workers that started now would see. None if it is too large to copy."""
    if (private := to_copy(source, forks)) is None:
        return None
    copies = {id(array): _copy_of(array) for array in private}
    return source.frozen(lambda array: _detached(copies.get(id(array), array)))


def _detached(array: Column) -> Column:
    return array.detach() if isinstance(array, torch.Tensor) else array


def _is_shared(array: Column, forks: bool) -> bool:
    """Whether a worker would see later writes to it, as a forked one does to a mapped file.

    torch sends a tensor to a worker that is not forked by putting it in shared memory.
    """
    if isinstance(array, NpyFile) or not forks:
        return not isinstance(array, np.ndarray)
    if isinstance(array, torch.Tensor):
        storage = array.untyped_storage()
        if storage.is_shared() or storage.resizable():  # torch allocated it
            return bool(storage.is_shared())
    elif array.flags.owndata:
        return False
    address = array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _ = line.split(b" ", 2)
        if permissions.endswith(b"s"):
            start, stop = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < stop:
                return True
    return False


def _copy_of(array: Column) -> Column:
    """Into NumPy's memory, which has huge pages: it is faster both to fill and to gather from."""
    if isinstance(array, np.ndarray):
        return np.array(array, order="C")
    if array.nbytes == 0:
        return array
    memory = torch.from_numpy(np.empty(array.nbytes, np.uint8))
    return memory.view(array.dtype).view(array.shape).copy_(array)
