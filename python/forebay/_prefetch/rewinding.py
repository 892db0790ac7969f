"""Tells from its behaviour whether a source went back to its start when it was iterated again."""

import enum
import io
import itertools
import operator
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType

import numpy as np

MAX_MARKS = 256
MAX_ITEMS = 16  # of a container, which may be the data itself

_Path = tuple[object, ...]
# What can be seen of a source's position: numbers, lengths, offsets, and the iterators it holds.
PositionMarks = dict[_Path, object]


class Outcome(enum.Enum):
    CONTINUED = enum.auto()
    REWOUND = enum.auto()
    MOVED = enum.auto()  # but not to its start
    UNKNOWN = enum.auto()


class _Identity(int):
    """The id of an iterator. Another in its place starts afresh."""


class _OneWayIdentity(_Identity):
    """That of an iterator which cannot go back."""


def is_one_way(iterator: object) -> bool:
    """Whether it is of a type that cannot go back: a generator, `map`, `cycle` and the like."""
    kind = type(iterator)
    return kind.__module__ in ("builtins", "itertools") or hasattr(kind, "_forebay_stream")


class _Touched(BaseException):
    pass


class _Untouchable:
    def __getattribute__(self, *_arguments: object) -> None:
        raise _Touched

    __setattr__ = __delattr__ = __getattribute__


def leaves_itself_alone(iterator: Iterator[object]) -> bool:
    """Whether its `__iter__` returns it without touching it, as Python asks of an iterator.

    The method is tried on a blank in its place, so the iterator may be busy on another thread.
    """
    method = type(iterator).__iter__
    if not isinstance(method, FunctionType):
        return is_one_way(iterator)
    if any(not callable(cell) for _, cell in _parts_of(method)):
        return False  # it may keep its position in what it closes over
    # Or in its module.
    blank, names = _Untouchable(), method.__globals__
    before = marks_of(*reversed(list(names.values())))
    try:
        return method(blank) is blank and marks_of(*reversed(list(names.values()))) == before
    except (_Touched, Exception):
        return False


def always_restarts(source: object) -> bool:
    """Whether it is of a kind that gives each pass all of its batches."""
    opens = getattr(type(source), "__iter__", None)
    if isinstance(source, Sequence | np.ndarray) or (opens is None and not callable(source)):
        return True
    tensorflow, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if tensorflow and isinstance(source, tensorflow.data.Dataset):
        return True
    if torch and opens is torch.utils.data.DataLoader.__iter__:
        return not isinstance(getattr(source, "dataset", None), torch.utils.data.IterableDataset)
    return bool(torch and isinstance(source, torch.Tensor))


def marks_of(*roots: object) -> PositionMarks:
    marks: PositionMarks = {}
    seen: set[int] = set()
    waiting: deque[tuple[_Path, object]] = deque(((n,), root) for n, root in enumerate(roots))
    while waiting and len(marks) < MAX_MARKS:
        path, value = waiting.popleft()
        kind = type(value)  # not isinstance, which a lazy proxy would answer by loading
        if value is None or issubclass(kind, int | str):
            marks[path] = value
        elif issubclass(kind, float | np.generic):
            marks[path] = repr(value)  # NaN is unequal to itself
        elif id(value) not in seen and not issubclass(kind, type | ModuleType):
            seen.add(id(value))
            marks[path] = _position_of(value)
            if issubclass(kind, Iterator) and len(path) > 1:
                marks[(*path, id)] = (_OneWayIdentity if is_one_way(value) else _Identity)(
                    id(value)
                )
            waiting.extend(((*path, key), part) for key, part in _parts_of(value))
            if len(path) == 1 and (opens := getattr(kind, "__iter__", None)):
                waiting.append(((*path, iter), opens))  # for what it closes over
    return marks


def _position_of(value: object) -> object:
    kind = type(value)
    try:
        if issubclass(kind, io.IOBase):
            return value.tell()  # type: ignore[attr-defined]
        if kind is np.ndarray:
            return value.flat[:MAX_ITEMS].tobytes()  # type: ignore[attr-defined]
        return operator.length_hint(value, -1) if kind.__module__ in _OWN_MODULES else None
    except (OSError, ValueError):  # a closed file, or a text file in the middle of its lines
        return None


_OWN_MODULES = ("builtins", "collections", "itertools")


def _parts_of(value: object) -> list[tuple[object, object]]:
    kind = type(value)
    try:
        if issubclass(kind, dict):
            return list(enumerate(itertools.islice(dict.values(value), MAX_ITEMS)))  # type: ignore[arg-type]
        if kind in (list, tuple):
            return list(enumerate(value[:MAX_ITEMS]))  # type: ignore[index]
        if isinstance(value, FunctionType):
            return list(enumerate(cell.cell_contents for cell in value.__closure__ or ()))
        if isinstance(value, MethodType):
            return [("self", value.__self__)]
        parts = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    except (AttributeError, RuntimeError, ValueError):  # a cell is empty, or a dict is changing
        return []
    for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
        slots = [name for name, each in vars(base).items() if type(each) is MemberDescriptorType]
        parts |= {name: getattr(value, name, None) for name in slots}
    return list(parts.items())


def judge(start: PositionMarks, stop: PositionMarks, now: PositionMarks) -> Outcome:
    """Compares the marks at a pass's start, where it stopped, and after the next `iter()`."""
    moved, changed = differences(start, stop), differences(stop, now)
    if any(isinstance(now[path], _Identity) for path in changed):
        return Outcome.REWOUND
    if any(now[path] == start[path] for path in changed & moved):
        return Outcome.REWOUND
    if changed & moved:
        return Outcome.MOVED
    is_seen = moved or any(isinstance(mark, _OneWayIdentity) for mark in now.values())
    return Outcome.CONTINUED if is_seen else Outcome.UNKNOWN


def differences(before: PositionMarks, after: PositionMarks) -> set[_Path]:
    return {path for path in before.keys() & after.keys() if before[path] != after[path]}
