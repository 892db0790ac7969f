"""Recognises datasets whose batches are just rows of tensors, for the native gather."""

import array
import copy
import itertools
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from ..._frameworks import torch_adapter, torch_private

MAX_SUBSETS = 16
MAX_SNAPSHOT_BYTES = 1 << 30
MAX_SNAPSHOT_SHARE = 1 / 16  # of the machine's memory


class Tensors:
    """A `TensorDataset` of plain tensors, and the `Subset`s around it, outermost first."""

    def __init__(self, subsets: Sequence[Any], base: Any) -> None:
        self._subsets, self._base = subsets, base
        self._links = list(itertools.pairwise([*subsets, base]))
        self.dataset = subsets[0] if subsets else base
        self.tensors = tuple(base.tensors)
        self._layout = _layout_of(self.tensors)

    def has_changed(self) -> bool:
        """Whether the dataset now has other tensors. Their values and the indices may change."""
        for subset, inner in self._links:
            if subset.dataset is not inner:
                return True
        try:
            return _layout_of(self._base.tensors) != self._layout
        except (AttributeError, RuntimeError, TypeError):  # they are not plain tensors any more
            return True

    def rows_for(self, indices: Any) -> Any:
        """Row numbers as an array, or None if the indices are other than torch plainly takes."""
        rows = _as_integers(indices)
        try:
            for subset in self._subsets:
                rows = None if rows is None else _look_up(subset.indices, rows)
        except IndexError:
            return None
        return rows

    def select(self, indices: Any) -> list[torch.Tensor] | None:
        """The batch, by torch's own gather, or None if that cannot take the indices."""
        rows = self.rows_for(indices)
        if rows is None or not len(rows):
            return None
        try:
            return [t.index_select(0, torch.from_numpy(rows)).contiguous() for t in self.tensors]
        except (IndexError, RuntimeError):
            return None

    def snapshot(self, forks: bool) -> "Tensors | None":
        """What workers that started now would see. None if it is too large to copy.

        torch sends tensors to a worker that is not forked by putting them in shared memory.
        """
        private = [tensor for tensor in self.tensors if forks and not _is_shared(tensor)]
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if sum(t.nbytes for t in private) > min(MAX_SNAPSHOT_BYTES, memory * MAX_SNAPSHOT_SHARE):
            return None
        copies = {id(tensor): _copy_of(tensor) for tensor in private}
        base = TensorDataset(*(copies.get(id(t), t).detach() for t in self.tensors))
        subsets: list[Any] = []
        for subset in reversed(self._subsets):
            indices = copy.copy(_as_integers(subset.indices))
            subsets.insert(0, Subset(subsets[0] if subsets else base, indices))
        return Tensors(subsets, base)


def recognise(dataset: Any) -> Tensors | None:
    subsets: list[Any] = []
    while len(subsets) < MAX_SUBSETS and _behaves_as(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    if not _behaves_as(dataset, TensorDataset):
        return None
    tensors = dataset.tensors
    if not tensors or not all(map(_is_plain, tensors)) or len({len(t) for t in tensors}) > 1:
        return None
    if not torch_private.collates_as_stock(torch.Tensor) or torch_private.collation_for(tuple):
        return None
    if not all(_are_integers(subset.indices) for subset in subsets):
        return None
    return Tensors(subsets, dataset)


def _behaves_as(dataset: Any, stock: type) -> bool:
    kind = type(dataset)
    return (
        issubclass(kind, stock)
        and "__getitems__" not in vars(dataset)
        and all(
            getattr(kind, name, None) is getattr(stock, name, None)
            for name in ("__getitem__", "__getitems__", "__getattr__", "tensors", "indices")
        )
    )


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or not torch_adapter.stacks_plainly(tensor):
        return False
    return tensor.dim() > 0 and not (tensor.is_conj() or tensor.is_neg())


def _layout_of(tensors: Sequence[torch.Tensor]) -> list[tuple[object, ...]]:
    return [(id(t), t.data_ptr(), t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors]


def _is_shared(tensor: torch.Tensor) -> bool:
    """Whether a forked process would see later writes to it, as it does to a mapped file."""
    storage = tensor.untyped_storage()
    if storage.is_shared() or storage.resizable():  # torch allocated it
        return bool(storage.is_shared())
    address = tensor.data_ptr()
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _ = line.split(b" ", 2)
        if permissions.endswith(b"s"):
            start, stop = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < stop:
                return True
    return False


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Into NumPy's memory, which has huge pages: it is faster both to fill and to gather from."""
    if tensor.nbytes == 0:
        return tensor
    memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _look_up(indices: Any, rows: Any) -> Any:
    """`indices[rows]`, from the indices as they are now."""
    if type(indices) in (list, tuple):
        try:
            found = operator.itemgetter(*rows.tolist())(indices)
            return np.frombuffer(array.array("q", found if len(rows) > 1 else [found]), np.int64)
        except (TypeError, OverflowError):
            return None
    if type(indices) is range:
        length = len(indices)
        if len(rows) and not -length <= rows.min() <= rows.max() < length:
            return None
        return indices.start + rows % max(length, 1) * indices.step
    view = _as_array(indices)
    return None if view is None else view[rows].astype(np.int64, copy=False)


def _are_integers(indices: Any) -> bool:
    if type(indices) in (list, tuple):
        return {int, np.int64}.issuperset(map(type, indices))
    return type(indices) is range or _as_array(indices) is not None


def _as_integers(indices: Any) -> Any:
    """A dense array of int64, or None."""
    if (view := _as_array(indices)) is not None:
        return np.ascontiguousarray(view, np.int64)
    if type(indices) is range:
        return np.arange(indices.start, indices.stop, indices.step)
    try:
        return np.array(indices, np.int64) if _are_integers(indices) else None
    except OverflowError:
        return None


def _as_array(indices: Any) -> Any:
    """A view of an array or a tensor of integers, or None."""
    if (
        type(indices) is torch.Tensor
        and indices.is_cpu
        and indices.dtype in (torch.int32, torch.int64)
    ):
        indices = indices.numpy()
    is_plain = type(indices) is np.ndarray and indices.ndim == 1 and indices.dtype.kind == "i"
    return indices if is_plain else None
