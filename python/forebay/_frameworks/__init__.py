"""One adapter for each framework. None is imported before the program needs it."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, Protocol

SUPPORTED = ("numpy", "torch")


class Unsupported(Exception):  # noqa: N818
    """A leaf cannot be delivered as asked. The text completes 'leaf "x" ...'."""


class Framework(Protocol):
    """What an adapter module provides. A dtype crosses between frameworks by its name."""

    NAME: str

    def dtype_named(self, name: str) -> Any:
        """Raises Unsupported."""

    def dtype_name(self, dtype: Any) -> str: ...

    def is_plain(self, array: Any) -> bool:
        """Whether it is no more than numbers at strides in host memory."""

    def expose(self, array: Any, keep_format: bool) -> tuple[Any, int, bool]:
        """A plain array for the native copy, its swap unit, and whether channels come last.

        They may only with `keep_format`, when the same framework will receive the array.
        """

    def carry(self, array: Any, gpu: int | None, borrow: bool) -> Callable[[], Any]:
        """Captures an array that is not plain. The result delivers it, on the consumer's thread."""

    def adopt(self, array: Any) -> Any:
        """A plain array of any framework as one of this, without a copy; None if impossible."""

    def wrap(self, memory: Any, shape: Any, dtype: Any, channels_last: bool) -> Any:
        """A host array over a buffer."""

    def empty(self, shape: Any, dtype: Any, gpu: int | None, channels_last: bool) -> Any:
        """A new array, and how to name it to the native copy."""

    def current_stream(self, gpu: int) -> int: ...


@functools.cache
def load(name: str) -> Framework:
    module: Any = importlib.import_module(f"{__name__}.{name}_adapter")
    return module  # type: ignore[no-any-return]


def _owner_of(kind: type) -> str:
    """The framework that a type of array belongs to, or "dlpack" for one that Forebay lacks."""
    for name, base in (("numpy", "ndarray"), ("torch", "Tensor")):
        if issubclass(kind, getattr(sys.modules.get(name), base, ())):
            return name
    return "dlpack"


owner_of: Callable[[type], str] = functools.lru_cache(maxsize=256)(_owner_of)
