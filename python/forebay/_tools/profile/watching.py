"""`watch`: shows a profile a loader that is not Forebay's."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar, overload

from ..._prefetch.passes import is_iterable
from ..._sources.saved_state import GETTERS, SETTERS

Batch = TypeVar("Batch")


@overload
def watch(iterable: Iterator[Batch]) -> "WatchedIterator[Batch]": ...  # type: ignore[overload-overlap]
@overload
def watch(iterable: Iterable[Batch]) -> "Watched[Batch]": ...
def watch(iterable: Iterable[Batch]) -> Iterable[Batch]:
    """The same batches, at the same moments, with the wait for each timed by any running `profile`.

    Nothing is read ahead, copied or moved. `len()` and other attributes are the iterable's own.
    """
    if not is_iterable(iterable):
        raise TypeError(
            f"watch: a {type(iterable).__name__} is not iterable. Give a loader, or anything else "
            "that a loop takes its batches from."
        )
    watched: Watched[Batch] = Watched(iterable)
    if isinstance(iterable, Iterator):
        return WatchedIterator(iterable, watched)
    return watched


class _Forwarding:
    __slots__ = ("__dict__", "__weakref__", "_watched")
    _watched: Any

    def __init__(self, watched: Any) -> None:
        object.__setattr__(self, "_watched", watched)
        for name in (*GETTERS, *SETTERS):  # run-time protocols do not look behind __getattr__
            if hasattr(watched, name):
                vars(self)[name] = getattr(watched, name)

    def __len__(self) -> int:
        return len(self._watched)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<forebay.watch of {type(self._watched).__name__}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_watched":
            raise AttributeError(name)
        return getattr(self._watched, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._watched, name, value)


class Watched(_Forwarding, Generic[Batch]):
    __slots__ = ()

    def __iter__(self) -> "WatchedIterator[Batch]":
        return WatchedIterator(iter(self._watched), self)


class WatchedIterator(_Forwarding, Generic[Batch]):
    __slots__ = ("_origin",)

    def __init__(self, batches: Iterator[Batch], origin: Watched[Batch]) -> None:
        super().__init__(batches)
        self._origin = origin

    def __iter__(self) -> "WatchedIterator[Batch]":
        batches = iter(self._watched)  # some iterators rewind there
        return self if batches is self._watched else WatchedIterator(batches, self._origin)

    def __next__(self) -> Batch:
        # Python looks for Ctrl-C after a call of next(), but not after a loop's own.
        for batch in map(next, (self._watched,)):
            return batch  # type: ignore[no-any-return]
        raise StopIteration
