"""Fills sampled graphs with rows of tables, ahead of need."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from torch_geometric.data import Data, HeteroData

from ..._frameworks import Device
from ..._prefetch.prefetcher import Prefetcher
from ..._table.table import FeatureTable

OPERATION = "pyg.prefetch"

Group = str | tuple[str, str, str] | None  # a node type or an edge type, if the graph has types
Tables = FeatureTable | Mapping[Any, FeatureTable]


def prefetch(
    loader: Iterable[object],
    device: Device = "auto",
    *,
    depth: int | Literal["auto"] = "auto",
    keep_on_host: Iterable[str | int] = (),
    borrow: bool = False,
    **tables: Tables,
) -> Prefetcher:
    """`forebay.prefetch` for a loader of sampled graphs, which gives each its rows of the tables.

    `x=table` sets a batch's `x` to `table[batch.n_id]`. A name that starts with "edge_" goes by
    `e_id`. For heterogeneous graphs, give a dict of tables by node type or edge type.
    """
    if not isinstance(loader, Iterable):
        raise TypeError(
            f"{OPERATION}: the loader is a {type(loader).__name__}. Give an iterable of graphs."
        )
    graph = getattr(loader, "data", None)
    for name, given in tables.items():
        by_type = given if isinstance(given, Mapping) else {None: given}
        for group, table in by_type.items():
            if not isinstance(table, FeatureTable):
                raise TypeError(
                    f"{OPERATION}: {name}= has a {type(table).__name__}. Give a "
                    "forebay.FeatureTable, or a dict of them by node type."
                )
            if group is not None and isinstance(graph, HeteroData):
                _check_type(name, group, graph)
    source = _FilledOnce if isinstance(loader, Iterator) else _Filled
    return Prefetcher(
        source(loader, tables),
        device,
        framework="torch",
        depth=depth,
        keep_on_host=keep_on_host,
        borrow=borrow,
    )


def _check_type(name: str, group: Group, graph: HeteroData) -> None:
    known = [*graph.node_types, *graph.edge_types]
    if group not in known:
        raise ValueError(
            f"{OPERATION}: {name}= has a table for {group!r}, but the graph's types are {known}."
        )


class _Filled:
    """The loader, with deferred rows in its batches."""

    def __init__(self, loader: Iterable[object], tables: Mapping[str, Tables]) -> None:
        vars(self).update(_loader=loader, _tables=tables)

    def __iter__(self) -> Iterator[object]:
        return map(self._fill, self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_loader"], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._loader, name, value)

    def _fill(self, batch: object) -> object:
        if not isinstance(batch, Data | HeteroData):
            raise TypeError(
                f"{OPERATION}: the loader gave a {type(batch).__name__}, not a Data or HeteroData. "
                "Put table.rows(ids) in such a batch yourself, and use forebay.prefetch."
            )
        batch = copy.copy(batch)  # the loader may keep its own
        for name, given in self._tables.items():
            for group, store, table in _stores(batch, name, given):
                by_edge = isinstance(group, tuple) or (group is None and name.startswith("edge_"))
                key = "e_id" if by_edge else "n_id"
                if key not in store:
                    where = "the batch" if group is None else f"the batch's {group!r}"
                    raise ValueError(
                        f"{OPERATION}: {where} has no {key} to look {name} up by. Use a loader "
                        f"that samples, or give the graph {key} = torch.arange(...)."
                    )
                store[name] = table.rows(store[key])
        return batch


class _FilledOnce(_Filled):
    def __iter__(self) -> Iterator[object]:
        return self

    def __next__(self) -> object:
        return self._fill(next(self._loader))


def _stores(
    batch: Data | HeteroData, name: str, given: Tables
) -> list[tuple[Group, Data, FeatureTable]]:
    """A type that was not sampled is left out."""
    if isinstance(batch, HeteroData) != isinstance(given, Mapping):
        wanted = "one table" if isinstance(given, Mapping) else "a dict of tables by node type"
        raise TypeError(
            f"{OPERATION}: the batch is a {type(batch).__name__}. Give {name}= {wanted}."
        )
    if isinstance(given, FeatureTable):
        return [(None, batch, given)]
    stores = dict([*batch.node_items(), *batch.edge_items()])
    return [(group, stores[group], table) for group, table in given.items() if stores.get(group)]
