"""How the containers of the `tensordict` package are taken apart and put together again.

A TensorDict's batch size and device follow from the entries that it is rebuilt with, so they are
right after an upload, a split among devices, and a queue's stacking.
"""

import itertools
import sys
from typing import NamedTuple

from .._frameworks import Device
from .types import Build, Keys, Nest, Opened, State


class Entries(dict[str, Nest]):
    """Stands for a TensorDict whose entries are not torch's, or do not share a batch size."""

    __slots__ = ("build", "state")
    build: Build
    state: State


class _Layout(NamedTuple):
    kind: type
    batch_size: tuple[int, ...]
    names: list[str | None]
    has_device: bool
    is_locked: bool
    anchor: tuple[str, int] | None  # an entry, and how many axes it has after the batch's


def is_collection(kind: type) -> bool:
    """Whether it is a kind of TensorDict or a tensorclass."""
    library = sys.modules.get("tensordict")
    if library is None:
        return False
    return issubclass(kind, library.TensorDictBase) or bool(library.is_tensorclass(kind))


def is_non_tensor(kind: type) -> bool:
    """Whether it is the wrapper in which a TensorDict keeps strings and other objects."""
    return is_collection(kind) and bool(getattr(kind, "_is_non_tensor", False))


def is_container(kind: type) -> bool:
    return is_collection(kind) and not is_non_tensor(kind)


def is_lazy_stack(build: Build | None, state: State) -> bool:
    """For an opened container."""
    return build is _build_stack or (build is _build_tensorclass and state[2] is _build_stack)


def open_entries(entries: Entries) -> Opened:
    return entries.build, entries.state, tuple(entries), tuple(entries.values())


def open_collection(node: Nest) -> Opened:
    library = sys.modules["tensordict"]
    if library.is_tensorclass(node):
        attributes = dict(vars(node))
        build, state, keys, children = open_collection(attributes.pop("_tensordict"))
        attributes["_non_tensordict"] = dict(attributes["_non_tensordict"])
        return _build_tensorclass, (type(node), attributes, build, state), keys, children
    if isinstance(node, library.LazyStackedTensorDict) and node.tensordicts:
        members = list(map(open_collection, node.tensordicts))
        state = [each[:3] for each in members], node.stack_dim, node.names, node.is_locked
        keys = [key for each in members for key in each[2]]
        return _build_stack, state, keys, [child for each in members for child in each[3]]
    if not isinstance(node, library.TensorDict):  # a view of another, or of a file
        node = node.to_tensordict()
    entries, size = dict(node.items()), tuple(node.batch_size)
    anchors = ((key, each.ndim - len(size)) for key, each in entries.items() if _shows(each, size))
    has_device = node.device is not None
    layout = _Layout(type(node), size, node.names, has_device, node.is_locked, next(anchors, None))
    return _build_tensordict, layout, tuple(entries), tuple(entries.values())


def _shows(entry: Nest, size: tuple[int, ...]) -> bool:
    """Whether the batch size can be read from the entry, also after it has been rebuilt."""
    if is_collection(type(entry)):
        return is_non_tensor(type(entry)) or not entry.is_empty()
    return not entry.is_nested and tuple(entry.shape[: len(size)]) == size


def _build_tensordict(layout: _Layout, keys: Keys, children: list[Nest]) -> Nest:
    library, torch = sys.modules["tensordict"], sys.modules["torch"]
    entries = dict(zip(keys, children, strict=True))
    if not all(isinstance(c, torch.Tensor | list) or is_collection(type(c)) for c in children):
        return _stand_in(_build_tensordict, layout, keys, children)
    for key, entry in entries.items():
        if type(entry) is list:  # a queue's objects, one for each sample
            rows = [e if is_non_tensor(type(e)) else library.NonTensorData(e) for e in entry]
            entries[key] = library.NonTensorStack(*rows)
    size = layout.batch_size
    if layout.anchor is not None:
        anchor = entries[layout.anchor[0]]
        size = tuple(anchor.shape[: max(anchor.ndim - layout.anchor[1], 0)])
    for key, entry in entries.items():
        if is_container(type(entry)) and entry.is_empty():
            entries[key] = _resize_empty(entry, len(layout.batch_size), size)
        elif is_collection(type(entry)) and tuple(entry.batch_size[: len(size)]) != size:
            return _stand_in(_build_tensordict, layout, keys, children)  # it has yet to be split

    devices = set().union(*map(_devices_of, entries.values()))
    device = devices.pop() if len(devices) == 1 else None
    if device is not None and device.type == "cpu" and not layout.has_device:
        device = None
    names = [*[None] * len(size), *layout.names][len(layout.names) :]
    # Nothing moves. Without non_blocking, it would wait for the device all the same.
    result = library.TensorDict(
        entries, size, device=device, names=names if any(names) else None, non_blocking=True
    )
    result.__class__ = layout.kind  # past a constructor with arguments of its own
    return result.lock_() if layout.is_locked else result


def _resize_empty(node: Nest, axes: int, size: tuple[int, ...]) -> Nest:
    """With `size` in place of its first axes. It has no entry to take that from."""
    if tuple(node.batch_size[:axes]) == size:
        return node
    entries = {key: _resize_empty(entry, axes, size) for key, entry in node.items()}
    return sys.modules["tensordict"].TensorDict(entries, (*size, *node.batch_size[axes:]))


def _devices_of(entry: Nest) -> set[Device]:
    if not is_collection(type(entry)):
        return {entry.device}
    if is_non_tensor(type(entry)):
        return set()
    return set().union(*map(_devices_of, open_collection(entry)[3]))


def _build_stack(state: State, keys: Keys, children: list[Nest]) -> Nest:
    opened, axis, names, is_locked = state
    rest = iter(children)
    members = [
        build(its, own, list(itertools.islice(rest, len(own)))) for build, its, own in opened
    ]
    if any(type(member) is Entries for member in members):
        return members
    stack = sys.modules["tensordict"].LazyStackedTensorDict(
        *members, stack_dim=axis, stack_dim_name=names[axis]
    )
    return stack.lock_() if is_locked else stack


def _build_tensorclass(state: State, keys: Keys, children: list[Nest]) -> Nest:
    kind, attributes, build, inner_state = state
    inner = build(inner_state, keys, children)
    if type(inner) is Entries:
        return _stand_in(_build_tensorclass, state, keys, children)
    if type(inner) is list:
        return inner
    result = object.__new__(kind)  # its __post_init__ has run once already
    vars(result).update(attributes, _tensordict=inner)
    vars(result)["_non_tensordict"] = dict(attributes["_non_tensordict"])
    return result


def _stand_in(build: Build, state: State, keys: Keys, children: list[Nest]) -> Entries:
    entries = Entries(zip(keys, children, strict=True))
    entries.build, entries.state = build, state
    return entries
