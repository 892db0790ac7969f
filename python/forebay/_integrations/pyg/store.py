"""PyG's `FeatureStore` interface, over tables."""

from collections.abc import Mapping

import numpy as np
import torch
import torch_geometric.data
from torch_geometric.data import TensorAttr

from ..._frameworks import Array
from ..._table.ids import Ids
from ..._table.table import FeatureTable

OPERATION = "pyg.FeatureStore"


_UNSET = TensorAttr().index


class _Attr(TensorAttr):  # type: ignore[misc]
    def is_set(self, key: str) -> bool:
        """PyG's own compares with `!=`, which fails for an index of NumPy's."""
        return getattr(self, key) is not _UNSET


class FeatureStore(torch_geometric.data.FeatureStore):  # type: ignore[misc]
    """Serves node features from tables, each on its own device.

    `FeatureStore(x=table, y=labels)` is for a homogeneous graph; for a heterogeneous one, give
    dicts by node type. `put_tensor` adds more. What is no `FeatureTable` becomes one for the CPU.

    With `deferred`, it answers with `table.rows(ids)`, for a loader under `prefetch`.
    """

    def __init__(self, *, deferred: bool = False, **tables: Array) -> None:
        super().__init__(_Attr)
        self._deferred = deferred
        self._tables: dict[tuple[object, str], FeatureTable] = {}
        for name, given in tables.items():
            for group, table in given.items() if isinstance(given, Mapping) else [(None, given)]:
                self.put_tensor(table, group_name=group, attr_name=name, index=None)

    def _put_tensor(self, tensor: Array, attr: TensorAttr) -> bool:
        is_table = isinstance(tensor, FeatureTable)
        table = tensor if is_table else FeatureTable(tensor, "cpu", framework="torch")
        if attr.index is not None and not np.array_equal(
            _as_ids(attr.index, len(table)).cpu(), np.arange(len(table))
        ):
            raise ValueError(
                f"{OPERATION}: tables are read-only, so {attr.attr_name!r} must be put whole. "
                "Pass index=None."
            )
        self._tables[attr.group_name, attr.attr_name] = table
        return True

    def update_tensor(self, tensor: Array, *args: object, **kwargs: object) -> bool:
        """As `put_tensor`. PyG's own would remove the old table even if the new is refused."""
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _get_tensor(self, attr: TensorAttr) -> Array:
        table = self._tables.get((attr.group_name, attr.attr_name))
        if table is None:
            raise KeyError(
                f"{OPERATION}: there is no {attr.attr_name!r} for group {attr.group_name!r}. It "
                f"has {list(self._tables)}."
            )
        ids = _as_ids(attr.index, len(table))
        return table.rows(ids) if self._deferred else table[ids]

    def _remove_tensor(self, attr: TensorAttr) -> bool:
        return self._tables.pop((attr.group_name, attr.attr_name), None) is not None

    def _get_tensor_size(self, attr: TensorAttr) -> tuple[int, ...] | None:
        table = self._tables.get((attr.group_name, attr.attr_name))
        if table is None or attr.index is None:
            return None if table is None else table.shape
        return (*_as_ids(attr.index, len(table)).shape, *table.shape[1:])

    def get_all_tensor_attrs(self) -> list[TensorAttr]:
        """A `TensorAttr` for each table, with its group's name and its own."""
        return [_Attr(group, name) for group, name in self._tables]


def _as_ids(index: Ids | None, rows: int) -> torch.Tensor:
    """A tensor, so that a NumPy table answers with one."""
    if index is None or isinstance(index, slice):
        index = np.arange(*(index or slice(None)).indices(rows))
    ids = index if isinstance(index, torch.Tensor) else torch.from_numpy(np.array(index))
    return ids.nonzero().view(-1) if ids.dtype is torch.bool and ids.shape == (rows,) else ids
