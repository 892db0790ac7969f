"""One adapter for each framework. None is imported before the program needs it.

A lane delivers a leaf through a `Carrier`. NumPy, torch and CuPy are carriers themselves. JAX and
TensorFlow, and torch on other accelerators, are `Sender`s: they take it on from the host.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from .deferred_rows import DeferredRows

if TYPE_CHECKING:
    from .transfer_thread import TransferThread

SUPPORTED = ("numpy", "torch", "jax", "tensorflow", "cupy")
_ARRAY_TYPES = {"torch": "Tensor", "jax": "Array", "tensorflow": "Tensor", "cupy": "ndarray"}


class Unsupported(Exception):  # noqa: N818
    """A leaf cannot be delivered as asked. The text completes 'leaf "x" ...'."""

    def __init__(self, text: str, kind: type[Exception] = TypeError) -> None:
        super().__init__(text)
        self.kind = kind  # what the user is to get


class Unavailable(Exception):  # noqa: N818
    """A framework has no such device. The text is whole sentences."""


class Carrier(Protocol):
    """A dtype crosses between frameworks by its name."""

    NAME: str

    def dtype_named(self, name: str) -> Any:
        """Raises Unsupported."""

    def adopt(self, array: Any) -> Any:
        """A plain array of any framework as one of this, without a copy; None if impossible."""

    def wrap(self, memory: Any, shape: Any, dtype: Any, channels_last: bool) -> Any:
        """A host array over a buffer."""

    def empty(self, shape: Any, dtype: Any, gpu: int | None, channels_last: bool) -> Any:
        """A new array, and how to name it to the native copy."""

    def current_stream(self, gpu: int) -> int: ...


class Framework(Carrier, Protocol):
    """NumPy and torch, whose host arrays native code reads."""

    def dtype_name(self, dtype: Any) -> str: ...

    def is_plain(self, array: Any) -> bool:
        """Whether it is no more than numbers at strides in host memory."""

    def expose(self, array: Any, keep_format: bool) -> tuple[Any, int, bool]:
        """A plain array for the native copy, its swap unit, and whether channels come last.

        They may only with `keep_format`, when the same framework will receive the array.
        """

    def carry(self, array: Any, gpu: int | None, borrow: bool) -> Callable[[], Any]:
        """Captures an array that is not plain. The result delivers it, on the consumer's thread."""


class Sender(Protocol):
    NAME: str

    def dtype_named(self, name: str) -> Any:
        """Raises Unsupported."""

    def find_device(self, kind: str, index: int | None) -> Any:
        """For "auto", "cpu", "cuda" or another accelerator's name. Raises Unavailable."""

    def device_name(self, device: Any) -> Any: ...

    def capture(self, array: Any, borrow: bool) -> Any:
        """One of its own arrays, where it is, safe from whatever the source does next."""

    def prepare(self, array: Any, device: Any) -> Any:
        """Makes a carrier's array, or a captured one, fit to send. Raises Unsupported."""

    def send(
        self, arrays: Sequence[Any], devices: Sequence[Any], transfers: "TransferThread"
    ) -> Callable[[], Sequence[Any]]:
        """Starts the transfer, on the consumer's thread. The result gives the arrays."""


@functools.cache
def load(name: str) -> Framework:
    module: Any = importlib.import_module(f"{__name__}.{name}_adapter")
    return module  # type: ignore[no-any-return]


def imported(name: str) -> Any:
    """The adapter, if the program has imported that framework."""
    return load(name) if sys.modules.get(name) else None


def jax_has_started() -> bool:
    """Whether it has its devices, so that asking about them starts nothing."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "backends_are_initialized", bool)())


def _kind_of(kind: type) -> str:
    """The framework that a type of array belongs to, or "dlpack" for one that Forebay lacks."""
    if issubclass(kind, np.ndarray | DeferredRows):
        return str(getattr(kind, "forebay_kind", "numpy"))
    for name, base in _ARRAY_TYPES.items():
        if issubclass(kind, getattr(sys.modules.get(name), base, ())):
            return name
    return "dlpack"


def _owner_of(kind: type) -> str:
    """The `Framework` that reads a type of array, or "dlpack" if it must be converted first."""
    if issubclass(kind, np.ndarray):
        return "numpy"
    return "torch" if kind_of(kind) == "torch" and not issubclass(kind, DeferredRows) else "dlpack"


def is_array(kind: type) -> bool:
    if issubclass(kind, DeferredRows):
        return True
    return hasattr(kind, "__dlpack__") or kind_of(kind) == "tensorflow"  # before 2.19


kind_of: Callable[[type], str] = functools.lru_cache(maxsize=256)(_kind_of)
owner_of: Callable[[type], str] = functools.lru_cache(maxsize=256)(_owner_of)
