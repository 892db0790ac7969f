"""Recognises datasets whose batches are just rows of tensors, for the native gather."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from .._feeds.native import NativeSource, rows_in_memory
from .._frameworks import torch_adapter, torch_private
from . import OPERATION

_MOST_SUBSETS = 16


@dataclass(frozen=True)
class Tensors:
    source: NativeSource
    length: int
    subsets: list[Any]  # each one's indices, outermost first

    def rows_for(self, indices: Any) -> Any:
        """Row numbers as an array, or None if the indices are other than torch plainly takes."""
        rows = _as_integers(indices)
        try:
            for subset in self.subsets:
                rows = None if rows is None else subset[rows]
        except IndexError:
            return None
        return rows


def recognise(dataset: Any) -> Tensors | None:
    subsets: list[Any] = []
    while len(subsets) < _MOST_SUBSETS and _behaves_as(dataset, Subset):
        subsets.append(_as_integers(dataset.indices))
        dataset = dataset.dataset
    if not _behaves_as(dataset, TensorDataset) or any(each is None for each in subsets):
        return None
    tensors = dataset.tensors
    if not tensors or not all(map(_is_plain, tensors)) or len({len(t) for t in tensors}) > 1:
        return None
    if not torch_private.collates_as_stock(torch.Tensor) or torch_private.collation_for(tuple):
        return None
    rows = [rows_in_memory(OPERATION, tensor) for tensor in tensors]
    return Tensors(NativeSource(tensors, rows, list), len(tensors[0]), subsets)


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


def _as_integers(indices: Any) -> Any:
    if type(indices) is range:
        return np.arange(indices.start, indices.stop, indices.step)
    if type(indices) in (list, tuple):
        if not {int, np.int64}.issuperset(map(type, indices)):
            return None
        try:
            return np.array(indices, np.int64)
        except OverflowError:
            return None
    if (
        type(indices) is torch.Tensor
        and indices.is_cpu
        and indices.dtype in (torch.int32, torch.int64)
    ):
        indices = indices.numpy()
    if type(indices) is np.ndarray and indices.ndim == 1 and indices.dtype.kind == "i":
        return np.ascontiguousarray(indices, np.int64)
    return None
