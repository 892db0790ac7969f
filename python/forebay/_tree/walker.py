"""Takes the arrays out of a nest of containers, and puts others in their places."""

import functools
import itertools
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from .._frameworks import Array, is_array
from .containers import BUILT_IN, opener_for
from .types import Build, Keys, Nest, State

MAX_LEVELS = 100
MAX_NODES = 1_000_000

# A container's builder, state, keys and children. With no builder, the state passes through.
Node = tuple[Build | None, State, Keys, list["TreeSpec"]]
# The structure of a nest. None is a leaf that was taken out. Plain tuples are the fastest to make.
TreeSpec = Node | None
Unvisited = tuple[Build | None, State, Keys, Sequence[Nest]]  # a node with its own children
# Gives None for a leaf to take out
Open = Callable[[Nest], Unvisited | None]
# Given a leaf, and whether it must be data: the nest has no arrays, or nothing else refers to it
Replace = Callable[[Nest, bool], Nest]
_Value = TypeVar("_Value")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
(ONE_REFERENCE,) = map(sys.getrefcount, [object()])  # the count of an item that one list holds
_MAX_TYPES = 1024
_array_types: set[type] = set()  # some of those that have been seen


class Extracted:
    """A leaf that is no array, and that `flatten` takes out with the arrays all the same."""

    __slots__ = ()


def _take_out(_array: Array) -> None:
    return None


def _pass_through(value: Nest) -> Node:
    # A row of a structured array is a view of it.
    return None, value.copy() if type(value) is np.void else value, (), []


@functools.lru_cache(maxsize=_MAX_TYPES)
def _find_opener(kind: type) -> Open:
    if not is_array(kind):
        return opener_for(kind) or _pass_through
    if len(_array_types) < _MAX_TYPES:
        _array_types.add(kind)
    return _take_out


_opener_for: Callable[[type], Open] = _find_opener


def open_node(node: Nest) -> Unvisited | None:
    """The `Open` of `flatten`, which takes out the arrays."""
    kind = type(node)
    if kind in ATOMS:
        return None, node, (), ()
    if kind is list and len(node) > 8 and ATOMS.issuperset(map(type, node)):
        return None, node.copy(), (), ()  # token ids and names, copied at C speed
    return _opener_for(kind)(node)


def flatten(
    operation: str, nest: Nest, replace: Replace | None = None
) -> tuple[list[Array], TreeSpec]:
    """`replace` gives what stands for each leaf that is no array, number or string."""
    kind = type(nest)
    if kind in _array_types:
        return [nest], None
    if kind in BUILT_IN and len(nest) <= MAX_NODES:
        # Most batches are one container of arrays, and need no walk.
        build, state, keys, children = BUILT_IN[kind](nest)
        if _array_types.issuperset(map(type, children)):
            return list(children), (build, state, keys, [None] * len(keys))
        del children  # or its items would look shared
    walk = _Walk(operation, open_node, _array_types)
    tree = walk.visit(nest)
    if not (replace and walk.has_objects):
        return walk.leaves, tree
    arrays: list[Array] = []
    return arrays, _replace_in(tree, replace, iter(walk.leaves), not walk.leaves, arrays)


def flatten_with(
    operation: str, nest: Nest, opener: Open, too_large: str | None = None
) -> tuple[list[Nest], TreeSpec]:
    """By other rules than `open_node`'s. `too_large` is the text for a cyclic or vast nest."""
    walk = _Walk(operation, opener, (), too_large)
    return walk.leaves, walk.visit(nest)


def flatten_values(operation: str, nest: Nest, batched: bool) -> tuple[list[Nest], TreeSpec]:
    """Takes out every leaf, not only arrays. A list of plain values, nested or not, is one leaf.

    In a batch, so is a tuple of them, which is how torch collates strings.
    """

    def open_value(node: Nest) -> Unvisited | None:
        has_rows = type(node) is list or (batched and type(node) is tuple and len(node) > 0)
        opener = _opener_for(type(node))
        is_leaf = opener is _pass_through or (has_rows and _holds_only_values(operation, node))
        return None if is_leaf else opener(node)

    return flatten_with(operation, nest, open_value)


def _holds_only_values(operation: str, node: Sequence[Nest]) -> bool:
    lists = [node]
    for _ in range(MAX_LEVELS):
        if len(lists) > MAX_NODES:
            raise ValueError(f"{operation}: the sample has over {MAX_NODES:,} lists.")
        kinds = set(map(type, itertools.chain.from_iterable(lists)))
        if any(_opener_for(kind) is not _pass_through for kind in kinds - {list}):
            return False
        if list in kinds and type(node) is tuple:
            return False  # a batch, whose leaves are those lists
        if list not in kinds:
            return True
        inner = (item for items in lists for item in items if type(item) is list)
        lists = list(itertools.islice(inner, MAX_NODES + 1))
    return False


def is_only_in_nest(listing: Sequence[object], index: int) -> bool:
    """Whether nothing refers to an item but the listing and one container of its nest."""
    (count,) = map(sys.getrefcount, listing[index : index + 1])
    return count <= ONE_REFERENCE + 2  # with the slice


@dataclass(slots=True)
class _Walk:
    operation: str
    opener: Open
    leaf_types: Container[type]  # some that `opener` would take out
    too_large: str | None = None
    leaves: list[Nest] = field(default_factory=list)
    has_objects: bool = False  # that pass through
    trail: list[object] = field(default_factory=list)
    budget: int = MAX_NODES

    def visit(self, node: Nest) -> TreeSpec:
        if (opened := self.opener(node)) is None:
            self.leaves.append(node)
            return None
        build, state, keys, children = opened
        if build is None:
            if type(state) is list:
                self.budget -= len(state) >> 8
            elif type(state) not in ATOMS:
                self.has_objects = True
            return None, state, (), []
        self.budget -= len(keys)
        self.trail.append(node)
        if self.budget < 0 or len(self.trail) > MAX_LEVELS:
            raise ValueError(f"{self.operation}: {self.too_large or self._problem()}")
        trees: list[TreeSpec] = []
        for child in children:
            if type(child) in self.leaf_types:  # saves a call
                self.leaves.append(child)
                trees.append(None)
            else:
                trees.append(self.visit(child))
        self.trail.pop()
        return build, state, keys, trees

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


def _replace_in(
    tree: TreeSpec, replace: Replace, found: Iterator[Array], alone: bool, arrays: list[Array]
) -> TreeSpec:
    """Replaces the leaves that are objects, once it is known whether they are `alone`."""
    if tree is None:
        arrays.append(next(found))
        return None
    is_data = alone or is_only_in_nest(tree, 1)
    build, leaf, _, children = tree
    if build is not None:
        children[:] = [_replace_in(child, replace, found, alone, arrays) for child in children]
    elif type(leaf) not in ATOMS and type(leaf) is not list:
        leaf = replace(leaf, is_data)
        if not isinstance(leaf, Extracted):
            return None, leaf, (), []
        arrays.append(leaf)
        return None
    return tree


def unflatten(tree: TreeSpec, arrays: Iterator[Array]) -> Nest:
    if tree is None:
        return next(arrays)
    build, state, keys, children = tree
    if build is None:
        return state
    items = [next(arrays) if child is None else unflatten(child, arrays) for child in children]
    return build(state, keys, items)


def distribute(
    tree: TreeSpec, value: _Value, split: Callable[[Node, _Value], Iterable[_Value]]
) -> list[_Value]:
    """Each leaf's part of `value`. `split` divides a node's part among its children."""
    if tree is None:
        return [value]
    found = []
    for child, part in zip(tree[3], split(tree, value), strict=False):
        if child is None:
            found.append(part)
        else:
            found += distribute(child, part, split)
    return found


def nodes(tree: TreeSpec, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], TreeSpec]]:
    """Every part of the tree with its path, each before its children."""
    yield path, tree
    if tree is not None:
        for key, child in zip(tree[2], tree[3], strict=True):
            yield from nodes(child, (*path, str(key)))


def containers_in(tree: TreeSpec) -> Iterator[tuple[Build, State]]:
    """The builder and the state of each container."""
    return ((node[0], node[1]) for _, node in nodes(tree) if node and node[0])


def array_paths(tree: TreeSpec) -> list[str]:
    """The path of each array, such as "meta.id"."""
    return [".".join(path) for path, node in nodes(tree) if node is None]


def other_leaves(tree: TreeSpec) -> list[tuple[str, Nest]]:
    """The path and the value of each leaf that passes through."""
    return [(".".join(path), node[1]) for path, node in nodes(tree) if node and not node[0]]


def for_native(tree: TreeSpec, type_of: Callable[[Node], type | None]) -> object:
    """As the bindings' TreeSpec takes it. `type_of` gives None for "a tuple or a list"."""
    if tree is None:
        return None
    keys = None if type(tree[2]) is range else tree[2]
    return type_of(tree), keys, [for_native(child, type_of) for child in tree[3]]


def describe(path: str) -> str:
    return f'leaf "{path}"' if path else "the array"
