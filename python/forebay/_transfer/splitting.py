"""Makes one batch for each of a list of devices."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._frameworks import kind_of
from .._tree import tensordicts
from .._tree.containers import is_graph
from .._tree.walker import TreeSpec, array_paths, describe, flatten
from .placement import Placement


class Shares(list[Any]):
    """One leaf that is split already: its part on each device."""


@functools.lru_cache(maxsize=256)
def bounds(rows: int, count: int) -> tuple[range, ...]:
    """As torch.tensor_split, and as the lane splits: the first devices get a row more."""
    starts = [rows // count * index + min(index, rows % count) for index in range(count + 1)]
    return tuple(map(range, starts, starts[1:]))


def _length(array: Any) -> int | None:
    shape = array.shape if hasattr(array, "shape") else (len(array),)
    return int(shape[0]) if len(shape) else None


def _slices(array: Any, count: int) -> list[Any]:
    rows = _length(array)
    return [...] * count if rows is None else [slice(r.start, r.stop) for r in bounds(rows, count)]


def cut(array: Any, count: int) -> Shares:
    """Slices of an array or a list. What has no axes goes to every device."""
    return Shares(
        copy.copy(array) if rows is ... else array[rows] for rows in _slices(array, count)
    )


def shares_of(array: Any, placement: Placement) -> Shares:
    """For a leaf that may be whole still: on the host, or on the first device."""
    count, kind = placement.shares or 1, kind_of(type(array))
    if type(array) is Shares or count == 1:
        return array if type(array) is Shares else Shares([array])
    if kind not in ("torch", "cupy"):
        return cut(array, count)
    place = placement.usual_place(kind)
    places = place.gpus or place.devices or [None] * count
    return Shares(map(place.framework.share, [array] * count, _slices(array, count), places))


def scatter(fill: Callable[[list[Any]], Any], arrays: list[Any], placement: Placement) -> list[Any]:
    """`fill` builds the batch of some arrays, and can be called only once."""
    operation, count = placement.operation, placement.shares or 1
    split = {id(array[0]): array for array in arrays if type(array) is Shares}
    first = fill([array[0] if type(array) is Shares else array for array in arrays])
    if count == 1:
        return [first]
    leaves, tree = flatten(operation, first)
    if not split.keys() <= set(map(id, leaves)):
        raise TypeError(
            f"{operation}: a container in the batch converts or hides its arrays, so it cannot be "
            "split among devices. Use a dict or a tuple."
        )
    columns = []
    for leaf in leaves:
        try:
            columns.append(split.get(id(leaf)) or shares_of(leaf, placement))
        except (IndexError, RuntimeError, TypeError) as error:
            raise TypeError(
                f"{operation}: {describe(array_paths(tree)[len(columns)])} cannot be split among "
                f"devices ({error}). Make it a dense array."
            ) from error
    lengths = {sum(map(_length, parts)) for parts in columns if _length(parts[0]) is not None}  # type: ignore[arg-type]
    rows = lengths.pop() if len(lengths) == 1 else -1
    return [
        # Containers are filled in place, so each device needs its own.
        _Rebuild(operation, iter([parts[shard] for parts in columns]), rows, shard, count).visit(
            flatten(operation, first)[1]
        )
        for shard in range(count)
    ]


class _Rebuild:
    """Besides arrays, it splits what holds a value for each row, as collated strings do."""

    def __init__(
        self, operation: str, arrays: Iterator[Any], rows: int, shard: int, count: int
    ) -> None:
        self._operation, self._arrays, self._rows = operation, arrays, rows
        self._shard, self._count = shard, count

    def visit(self, tree: TreeSpec) -> Any:
        if tree is None:
            return next(self._arrays)
        build, state, keys, children = tree
        if is_graph(build):
            raise TypeError(
                f"{self._operation}: a graph cannot be split among devices along axis 0. Use one "
                "loader for each device."
            )
        if tensordicts.is_lazy_stack(build, state):
            raise TypeError(
                f"{self._operation}: a lazy stack of TensorDicts cannot be split among devices. "
                "Call contiguous() on it."
            )
        node = state if build is None else build(state, keys, list(map(self.visit, children)))
        if _is_a(node, "tensorflow", "SparseTensor"):
            raise TypeError(
                f"{self._operation}: a sparse tensor cannot be split among devices. Make it dense "
                "or ragged."
            )
        if _is_a(node, "tensorflow", "RaggedTensor") or _is_a(node, "jax", "Array"):  # of keys
            return self._share(node)
        if tensordicts.is_non_tensor(type(node)):
            return self._share(node)
        if type(node) not in (list, tuple) or len(node) != self._rows or _has_arrays(tree):
            return node
        is_per_row = type(node) is list or all(isinstance(item, str | bytes) for item in node)
        return self._share(node) if is_per_row else node

    def _share(self, node: Any) -> Any:
        rows = _slices(node, self._count)[self._shard]
        return node if rows is ... else node[rows]


def _is_a(node: Any, module: str, name: str) -> bool:
    return isinstance(node, getattr(sys.modules.get(module), name, ()))


def _has_arrays(tree: TreeSpec) -> bool:
    return tree is None or any(map(_has_arrays, tree[3]))
