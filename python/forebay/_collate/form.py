"""The form of a sample: its containers, and what kind of leaf stands in each place."""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from .._frameworks import load, numpy_adapter, owner_of
from .._tree.containers import keys_of
from .._tree.walker import MAX_LEVELS, MAX_NODES

Build = Callable[[list[Any]], Any]


class Kind(enum.IntEnum):
    """As the native stacker numbers them."""

    OTHER = 0
    ARRAY = 1
    TENSOR = 2
    SCALAR = 3
    INT = 4
    FLOAT = 5
    BOOL = 6


_NUMBERS = {int: (Kind.INT, "int64"), float: (Kind.FLOAT, "float64"), bool: (Kind.BOOL, "bool")}


@dataclass(slots=True)
class Column:
    """One leaf of the samples."""

    path: str
    position: str  # the path, with numbers in place of a namedtuple's names
    in_sequence: bool
    type: type
    kind: Kind = Kind.OTHER
    owner: str = "numpy"  # the framework whose dtype it has
    dtype: Any = None
    may_vary: bool = False
    origin: str = "numpy"  # the framework of the samples, if they were converted

    @classmethod
    def of(cls, leaf: Any, path: str, position: str, in_sequence: bool) -> "Column":
        kind = type(leaf)
        column = cls(path, position, in_sequence, kind)
        owner = owner_of(kind)
        adapter: Any = load("numpy" if owner == "dlpack" else owner)
        if kind in _NUMBERS:
            column.kind, column.dtype = _NUMBERS[kind][0], np.dtype(_NUMBERS[kind][1])
        elif kind in (np.ndarray, np.memmap) and adapter.is_plain(leaf):
            column.kind, column.dtype = Kind.ARRAY, leaf.dtype
        elif kind.__module__ == "numpy" and isinstance(leaf, np.generic):
            if leaf.dtype.kind in "fiubc":
                column.kind, column.dtype = Kind.SCALAR, leaf.dtype
        elif owner == "torch" and adapter.stacks_plainly(leaf):
            column.kind, column.owner, column.dtype = Kind.TENSOR, owner, leaf.dtype
        return column

    @property
    def name(self) -> str:
        return f'leaf "{self.path}"' if self.path else "the sample"

    def for_stacker(self) -> tuple[Any, ...]:
        dtype = self.dtype
        swap_unit = numpy_adapter.swap_unit(dtype) if self.kind is Kind.ARRAY else 0
        to_check = dtype if self.kind in (Kind.ARRAY, Kind.TENSOR) else None
        item = 0 if dtype is None else dtype.itemsize
        return int(self.kind), self.type, to_check, item, swap_unit, self.may_vary


class Rules(Protocol):
    """What differs between ways to collate."""

    operation: str

    def builder(self, node: Any) -> Build | None:
        """How to make a batch's container like this mapping or sequence. None for a leaf."""


@dataclass(slots=True)
class _Node:
    type: type
    path: str
    keys: list[Any] | None
    children: list["_Node | None"]
    build: Build


class Mismatch(Exception):  # noqa: N818
    """A sample's containers are unlike the first's."""

    def __init__(
        self, kind: type[Exception], path: str, has: str, first_has: str, items: Any = None
    ) -> None:
        self.kind, self.path, self.has, self.first_has = kind, path, has, first_has
        self.items = items  # the sequence, if only its length differs


class Form:
    """Taken from a batch's first sample, which decides what the batch will be."""

    def __init__(self, sample: Any, rules: Rules) -> None:
        self.columns: list[Column] = []
        self.leaves: list[Any] = []  # the sample's, for the taking
        self.is_simple = True  # its containers hold nothing but their items
        self._rules = rules
        self._root = self._visit(sample, (), (), False)

    def _visit(
        self, value: Any, path: tuple[str, ...], position: tuple[str, ...], in_sequence: bool
    ) -> _Node | None:
        if len(path) > MAX_LEVELS or len(self.columns) > MAX_NODES:
            raise ValueError(
                f"{self._rules.operation}: a sample is cyclic, is nested more than {MAX_LEVELS} "
                f"levels deep or has over {MAX_NODES:,} leaves. Flatten it, and use arrays."
            )
        build = self._rules.builder(value)
        if build is None:
            self.columns.append(Column.of(value, ".".join(path), ".".join(position), in_sequence))
            self.leaves.append(value)
            return None
        kind = type(value)
        fields = getattr(value, "_fields", None) if isinstance(value, tuple) else None
        self.is_simple &= kind in (tuple, list, dict) or (fields is not None)
        keys = keys_of(value) if isinstance(value, Mapping) else None
        items = list(value) if keys is None else [value[key] for key in keys]
        places = range(len(items)) if keys is None else keys
        children = [
            self._visit(item, (*path, str(name)), (*position, str(place)), keys is None)
            for item, name, place in zip(items, fields or places, places, strict=True)
        ]
        return _Node(kind, ".".join(path), keys, children, build)

    def for_stacker(self) -> Any:
        def convert(node: _Node | None) -> Any:
            return node and (node.type, node.keys, list(map(convert, node.children)))

        return convert(self._root)

    def take_apart(self, sample: Any, extra: list[str]) -> list[Any]:
        """The leaves of a later sample. Appends to `extra` the paths of keys that it alone has."""
        leaves: list[Any] = []
        _take_apart(self._root, sample, leaves, extra)
        return leaves

    def build(self, leaves: Iterator[Any]) -> Any:
        return _build(self._root, leaves)


# Not closures: one that calls itself is a cycle, which would keep the leaves until a collection.
def _take_apart(node: _Node | None, value: Any, leaves: list[Any], extra: list[str]) -> None:
    if node is None:
        leaves.append(value)
        return
    for child, item in zip(node.children, _items(node, value, extra), strict=False):
        _take_apart(child, item, leaves, extra)


def _build(node: _Node | None, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    return node.build([_build(child, leaves) for child in node.children])


def _items(node: _Node, value: Any, extra: list[str]) -> Sequence[Any]:
    prefix = node.path + "." if node.path else ""
    unlike = f"is a {type(value).__name__}", f"a {node.type.__name__}"
    if node.keys is None:
        try:
            items = list(value)
        except TypeError:
            raise Mismatch(TypeError, node.path, *unlike) from None
        if len(items) != len(node.children):
            raise Mismatch(
                RuntimeError, node.path, f"has {len(items)} items", str(len(node.children)), value
            )
        return items
    items = []
    for key in node.keys:
        try:
            items.append(value[key])
        except KeyError:
            raise Mismatch(KeyError, f"{prefix}{key}", "is missing", "present") from None
        except (IndexError, TypeError):
            raise Mismatch(TypeError, node.path, *unlike) from None
    if isinstance(value, Mapping) and len(keys := keys_of(value)) != len(node.keys):
        known = set(node.keys)
        extra.extend(f"{prefix}{key}" for key in keys if key not in known)
    return items
