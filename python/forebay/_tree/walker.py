"""Takes the arrays out of a nest of containers, and puts others in their places."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .._frameworks import is_array
from .containers import Build, Opener, opener_for

MAX_LEVELS = 100
MAX_NODES = 1_000_000

# The shape of a nest. None is an array; a node with no builder is a value that passes through.
TreeSpec = tuple[Build | None, Any, Sequence[Any], list[Any]] | None
# Given a leaf, and whether it must be data: the nest has no arrays, or nothing else refers to it
Replace = Callable[[Any, bool], Any]
Path = tuple[str, ...]

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
(ONE_REFERENCE,) = map(sys.getrefcount, [object()])  # the count of an item that one list holds
_ARRAY: Any = object()
_MAX_TYPES = 1024
_array_types: set[type] = set()  # some of those that have been seen


class Extracted:
    """A leaf that is no array, and that `flatten` takes out with the arrays all the same."""

    __slots__ = ()


@functools.lru_cache(maxsize=_MAX_TYPES)
def _handler_for(kind: type) -> Opener | None:
    if not is_array(kind):
        return opener_for(kind)
    if len(_array_types) < _MAX_TYPES:
        _array_types.add(kind)
    return _ARRAY  # type: ignore[no-any-return]


def flatten(
    operation: str, nest: Any, replace: Replace | None = None
) -> tuple[list[Any], TreeSpec]:
    """`replace` gives what stands for each leaf that is no array, number or string."""
    kind = type(nest)
    if kind in _array_types:
        return [nest], None
    if (kind is tuple or kind is list or kind is dict) and len(nest) <= MAX_NODES:
        # Most batches are one container of arrays, and need no walk.
        build, state, keys, children = _handler_for(kind)(nest)  # type: ignore[arg-type, misc]
        if _array_types.issuperset(map(type, children)):
            return list(children), (build, state, keys, [None] * len(keys))
        del children  # or its items would look shared
    walk = _Walk(operation, replace)
    tree = walk.visit(nest)
    return walk.arrays, walk.finish(tree) if walk.objects else tree


def flatten_values(operation: str, nest: Any, batched: bool) -> tuple[list[Any], TreeSpec]:
    """Takes out every leaf, not only arrays. A list of plain values, nested or not, is one leaf.

    In a batch, so is a tuple of them, which is how torch collates strings.
    """
    walk = _ValueWalk(operation)
    walk.rows_types = (list, tuple) if batched else (list,)
    return walk.arrays, walk.visit(nest)


def is_only_in_nest(listing: Sequence[Any], index: int) -> bool:
    """Whether nothing refers to an item but the listing and one container of its nest."""
    (count,) = map(sys.getrefcount, listing[index : index + 1])
    return count <= ONE_REFERENCE + 2  # with the slice


class _Walk:
    __slots__ = ("arrays", "budget", "objects", "operation", "replace", "trail")

    def __init__(self, operation: str, replace: Replace | None = None) -> None:
        self.operation, self.replace = operation, replace
        self.arrays: list[Any] = []
        self.objects = False  # whether there are leaves to replace
        self.trail: list[Any] = []
        self.budget = MAX_NODES

    def visit(self, node: Any) -> TreeSpec:
        handler = _handler_for(type(node))  # type: ignore[arg-type]
        if handler is _ARRAY:
            self.arrays.append(node)
            return None
        if handler is None:
            if type(node) is np.void:  # a row of a structured array is a view of it
                node = node.copy()
            if type(node) not in ATOMS and self.replace is not None:
                self.objects = True
            return None, node, (), []
        if type(node) is list and len(node) > 8 and ATOMS.issuperset(map(type, node)):
            self.budget -= len(node) >> 8  # token ids and names, copied at C speed
            return None, node.copy(), (), []

        build, state, keys, children = handler(node)
        self.budget -= len(keys)
        self.trail.append(node)
        if self.budget < 0 or len(self.trail) > MAX_LEVELS:
            raise ValueError(f"{self.operation}: {self._problem()}")
        trees = [self.visit(child) for child in children]
        self.trail.pop()
        return build, state, keys, trees

    def finish(self, tree: TreeSpec) -> TreeSpec:
        """Replaces the leaves that are objects, now that it is known whether there are arrays."""
        found = self.arrays[:]
        self.arrays.clear()
        return self._replace_in(tree, iter(found), not found)

    def _replace_in(self, tree: TreeSpec, found: Iterator[Any], alone: bool) -> TreeSpec:
        if tree is None:
            self.arrays.append(next(found))
            return None
        is_data = alone or is_only_in_nest(tree, 1)
        build, leaf, _, children = tree
        if build is not None:
            children[:] = [self._replace_in(child, found, alone) for child in children]
        elif type(leaf) not in ATOMS and type(leaf) is not list and self.replace is not None:
            leaf = self.replace(leaf, is_data)
            if not isinstance(leaf, Extracted):
                return None, leaf, (), []
            self.arrays.append(leaf)
            return None
        return tree

    def _problem(self) -> str:
        seen = set()
        for node in self.trail:
            if id(node) in seen:
                return (
                    f"the batch is cyclic: a {type(node).__name__} in it contains itself. Remove "
                    "the cycle, or wrap it in a plain object, which passes through."
                )
            seen.add(id(node))
        if self.budget < 0:
            return f"the batch has over {MAX_NODES:,} items. Stack them into arrays."
        return f"the batch is nested more than {MAX_LEVELS} levels deep. Flatten it."


class _ValueWalk(_Walk):
    __slots__ = ("rows_types",)
    rows_types: tuple[type, ...]

    def visit(self, node: Any) -> TreeSpec:
        if _handler_for(type(node)) is None or self._holds_only_values(node):  # type: ignore[arg-type]
            self.arrays.append(node)
            return None
        return super().visit(node)

    def _holds_only_values(self, node: Any) -> bool:
        lists = [node] if type(node) in self.rows_types and (node or type(node) is list) else []
        for _ in range(MAX_LEVELS if lists else 0):
            if len(lists) > MAX_NODES:
                raise ValueError(f"{self.operation}: the sample has over {MAX_NODES:,} lists.")
            kinds = set(map(type, itertools.chain.from_iterable(lists)))
            if any(_handler_for(kind) for kind in kinds - {list}):
                return False
            if list in kinds and type(node) is tuple:
                return False  # a batch, whose leaves are those lists
            if list not in kinds:
                return True
            inner = (item for items in lists for item in items if type(item) is list)
            lists = list(itertools.islice(inner, MAX_NODES + 1))
        return False


def unflatten(tree: TreeSpec, arrays: Iterator[Any]) -> Any:
    if tree is None:
        return next(arrays)
    build, state, keys, children = tree
    if build is None:
        return state
    items = [next(arrays) if child is None else unflatten(child, arrays) for child in children]
    return build(state, keys, items)


def containers_in(tree: TreeSpec) -> Iterator[tuple[Build, Any]]:
    """The builder and the state of each container."""
    return ((node[0], node[1]) for _, node in _nodes(tree, ()) if node and node[0])


def array_paths(tree: TreeSpec) -> list[str]:
    """The path of each array, such as "meta.id"."""
    return [".".join(path) for path, node in _nodes(tree, ()) if node is None]


def other_leaves(tree: TreeSpec) -> list[tuple[str, Any]]:
    """The path and the value of each leaf that passes through."""
    return [(".".join(path), node[1]) for path, node in _nodes(tree, ()) if node and not node[0]]


def all_paths(tree: TreeSpec) -> list[str]:
    return [".".join(path) for path, _ in _nodes(tree, ()) if path]


def _nodes(tree: TreeSpec, path: Path) -> Iterator[tuple[Path, TreeSpec]]:
    yield path, tree
    if tree is not None:
        for key, child in zip(tree[2], tree[3], strict=True):
            yield from _nodes(child, (*path, str(key)))


def describe(path: str) -> str:
    return f'leaf "{path}"' if path else "the array"
