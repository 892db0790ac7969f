"""How each kind of container in a batch is taken apart and put together again.

Opening a container takes a snapshot, since the source may refill it before it is delivered.
"""

import contextlib
import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._frameworks import imported, load
from . import tensordicts
from .types import Build, Keys, Nest, Opened, Opener, State


def is_a(kind: type, module: str, name: str) -> bool:
    """Whether it derives from a class of a module that the program may not have imported."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def opener_for(kind: type) -> Opener | None:
    """Returns None for a type that is no container."""
    if kind in BUILT_IN:
        return BUILT_IN[kind]
    if is_a(kind, "torch_geometric.data.data", "BaseData"):
        return _open_graph
    if tensordicts.is_collection(kind):
        return None if tensordicts.is_non_tensor(kind) else tensordicts.open_collection
    if issubclass(kind, Mapping):
        copyable = issubclass(kind, dict) or hasattr(kind, "__copy__")
        return _open_mutable if copyable and issubclass(kind, MutableMapping) else open_mapping
    if issubclass(kind, tuple):
        return _open_tuple_subclass
    if issubclass(kind, list):
        return lambda items: (_fill_items, copy.copy(items), range(len(items)), items)
    if issubclass(kind, SimpleNamespace):
        return _open_record
    if (jax := imported("jax")) and jax.is_pytree(kind):
        return _open_registered_record if dataclasses.is_dataclass(kind) else _open_pytree
    return _open_record if dataclasses.is_dataclass(kind) else None


def _build_tuple(_state: None, _keys: Keys, children: list[Nest]) -> Nest:
    return tuple(children)


def _build_list(_state: None, _keys: Keys, children: list[Nest]) -> Nest:
    return children


def _build_dict(_state: None, keys: Keys, children: list[Nest]) -> Nest:
    return dict(zip(keys, children))  # noqa: B905 (strict= doubles the cost)


BUILT_IN: dict[type, Opener] = {
    tuple: lambda items: (_build_tuple, None, range(len(items)), items),
    list: lambda items: (_build_list, None, range(len(items)), items),
    dict: lambda items: (_build_dict, None, tuple(items), tuple(items.values())),
    tensordicts.Entries: tensordicts.open_entries,
}


def _open_tuple_subclass(items: Nest) -> Opened:
    state = type(items), dict(getattr(items, "__dict__", ()))
    return _build_tuple_subclass, state, getattr(items, "_fields", range(len(items))), items


def _build_tuple_subclass(state: State, _keys: Keys, children: list[Nest]) -> Nest:
    kind, attributes = state
    try:
        result = tuple.__new__(kind, children)  # past a constructor with arguments of its own
    except TypeError:
        result = kind(children)  # a type written in C, such as torch.Size
    if attributes:
        vars(result).update(attributes)
    return result


def namedtuple_type(build: Build | None, state: State) -> type | None:
    """The class of an opened container, if it is a namedtuple."""
    return state[0] if build is _build_tuple_subclass and hasattr(state[0], "_fields") else None


def differing_attribute(build: Build | None, state: State, other: Nest) -> str | None:
    """The name of a public attribute, not an item, that is unlike in an opened container."""
    if build is _build_tuple_subclass:
        own = state[1]
    elif build is _fill_items or build is _fill_mapping:
        own = getattr(state, "__dict__", {})
    else:
        return None
    others = getattr(other, "__dict__", None)
    if others is None:  # a built-in container in its place
        return None
    for name in [name for name in own | others if not str(name).startswith("_")]:
        is_item = isinstance(other, Mapping) and name in other
        if is_item or (name == "data" and isinstance(other, UserDict)):
            continue
        if own.get(name) is not others.get(name) and not _equal(own.get(name), others.get(name)):
            return str(name)
    return None


def _equal(one: Nest, other: Nest) -> bool:
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # arrays
        return np.array_equal(one, other)


def _open_record(record: Nest) -> Opened:
    names = list(getattr(record, "__dict__", ()))
    if dataclasses.is_dataclass(record):
        fields = (field.name for field in dataclasses.fields(record))
        names = list(dict.fromkeys([*(name for name in fields if hasattr(record, name)), *names]))
    return _fill_record, copy.copy(record), names, [getattr(record, name) for name in names]


def _fill_record(shell: Nest, names: Keys, children: list[Nest]) -> Nest:
    for name, child in zip(names, children, strict=True):
        if getattr(shell, name) is not child:
            object.__setattr__(shell, name, child)  # frozen ones too
    return shell


def keys_of(mapping: Mapping[Any, Nest]) -> Keys:
    """Some mappings iterate over their rows or their values."""
    return list(mapping.keys())


def _open_mutable(mapping: Nest) -> Opened:
    keys = keys_of(mapping)
    children = [mapping[key] for key in keys]
    try:
        shell = copy.copy(mapping)
    except (TypeError, KeyError):  # frozen, or its __getattr__ looks up keys
        return _construct_mapping, type(mapping), keys, children
    if isinstance(mapping, dict) and type(mapping).__dictoffset__ and vars(mapping) is mapping:
        object.__setattr__(shell, "__dict__", shell)
    return _fill_mapping, shell, keys, children


def _fill_items(shell: Nest, keys: Keys, children: list[Nest]) -> Nest:
    for key, child in zip(keys, children, strict=True):
        shell[key] = child
    return shell


def _fill_mapping(shell: Nest, keys: Keys, children: list[Nest]) -> Nest:
    try:
        return _fill_items(shell, keys, children)
    except TypeError:  # a frozen dict
        return _construct_mapping(type(shell), keys, children)


def _construct_mapping(kind: Any, keys: Keys, children: list[Nest]) -> Nest:
    plain = _build_dict(None, keys, children)
    try:
        return kind(plain)
    except Exception:  # a view of a file or a store, which cannot hold other values
        return plain


def open_mapping(mapping: Nest) -> Opened:
    """Any other mapping is deep-copied down to its values.

    A shallow copy would share its storage with the source's, and assigning could write to a file.
    """
    keys = keys_of(mapping)
    children = [mapping[key] for key in keys]
    try:
        shell = copy.deepcopy(mapping, {id(child): child for child in children})
        holds_them = _holds(shell, keys, children)
    except Exception:  # it holds a file or a lock
        holds_them = False
    if holds_them:
        return _substitute, (shell, children), keys, children
    return _construct_mapping, type(mapping), keys, children


def _holds(mapping: Nest, keys: Keys, children: Sequence[Nest]) -> bool:
    return all(mapping[key] is child for key, child in zip(keys, children, strict=True))


def _substitute(state: State, keys: Keys, children: list[Nest]) -> Nest:
    shell, before = state
    result = copy.deepcopy(shell, {id(old): new for old, new in zip(before, children, strict=True)})
    with contextlib.suppress(Exception):
        if _holds(result, keys, children):
            return result
    return _construct_mapping(type(shell), keys, children)  # one object stood in several places


def _open_pytree(node: Nest) -> Opened:
    structure, keys, children = load("jax").open_pytree(node)
    return _build_pytree, structure, keys, children


def _build_pytree(structure: State, _keys: Keys, children: list[Nest]) -> Nest:
    return structure.unflatten(children)


def _open_registered_record(record: Nest) -> Opened:
    """Its static fields are no children. It is still rebuilt without its constructor."""
    _, shell, names, children = opened = _open_record(record)
    structure, keys, _ = load("jax").open_pytree(record)
    if not set(keys).issubset(names):  # it does not say which fields they are
        return opened
    static = {field.name for field in dataclasses.fields(record) if field.init}.difference(keys)
    parts = {name: child for name, child in zip(names, children, strict=True) if name not in static}
    return _fill_registered_record, (shell, structure), list(parts), list(parts.values())


def _fill_registered_record(state: State, names: Keys, children: list[Nest]) -> Nest:
    return _fill_record(state[0], names, children)


def pytree_structure(build: Build | None, state: State) -> Nest:
    """That of an opened container, with its static part, if it is one of JAX's pytrees."""
    return (
        state if build is _build_pytree else state[1] if build is _fill_registered_record else None
    )


def is_graph(build: Build | None) -> bool:
    return build is _fill_graph


def _open_graph(graph: Nest) -> Opened:
    """PyG's own bookkeeping, such as a Batch's slices, stays on the host, as with its `to()`."""
    shell = copy.copy(graph)
    places, paths, children = [], [], []
    for store in shell.stores:
        group = store._key
        prefix = (
            "" if group is None else ("__".join(group) if type(group) is tuple else group) + "."
        )
        for name, child in store.items():
            places.append((store, name))
            paths.append(prefix + name)
            children.append(child)
    return _fill_graph, (shell, places), paths, children


def _fill_graph(state: State, _paths: Keys, children: list[Nest]) -> Nest:
    shell, places = state
    for (store, name), child in zip(places, children, strict=True):
        store[name] = child
    return shell
