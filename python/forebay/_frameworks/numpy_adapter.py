"""NumPy, which has no GPU."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .._tree.buffers import capture_items
from . import Unsupported

NAME = "numpy"

_STAND_INS = {
    kind: type("StandIn", (np.ndarray,), {"forebay_kind": kind})
    for kind in ("jax", "tensorflow", "cupy")
}
# Any other subclass means more than its numbers: a mask or a unit.
_PLAIN_TYPES = frozenset({np.ndarray, np.memmap, np.matrix, *_STAND_INS.values()})


def standing_for(kind: str, array: Any) -> Any:
    """Marks numbers that were another framework's, so that they are delivered as its again."""
    return array.view(_STAND_INS[kind]) if kind in _STAND_INS else array


@functools.cache
def dtype_named(name: str) -> Any:
    try:
        return np.dtype(name)
    except TypeError:
        pass
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except ImportError:
        remedy = "Install ml_dtypes, or convert it in the source"
    except AttributeError:
        remedy = "Convert it in the source"
    raise Unsupported(f"has dtype {name}, which NumPy lacks. {remedy}.")


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: Any) -> str:
    return str(dtype.name)


def is_plain(array: Any) -> bool:
    dtype = array.dtype
    is_number = dtype.kind in "fiubc" or dtype.type.__module__ == "ml_dtypes"
    return is_number and type(array) in _PLAIN_TYPES


def swap_unit(dtype: Any) -> int:
    """The size of the numbers whose bytes must be reversed; zero in native order."""
    return 0 if dtype.isnative else int(dtype.itemsize) // (2 if dtype.kind == "c" else 1)


def expose(array: Any, keep_format: bool) -> tuple[Any, int, bool]:
    return array, swap_unit(array.dtype), False


def carry(array: Any, gpu: int | None, borrow: bool) -> Callable[[], Any]:
    """Strings, objects, dates, records and masked arrays stay what they are, on the host."""
    kept = array if borrow else array.copy()
    if kept.dtype.hasobject and not borrow:
        capture_items(kept)
    return lambda: kept


def adopt(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError, TypeError, ValueError):
            return None
    return np.asarray(array) if array.dtype.isnative else None


def wrap(memory: Any, shape: Any, dtype: Any, channels_last: bool) -> Any:
    return np.ndarray(shape, dtype, memory)


def empty(shape: Any, dtype: Any, gpu: int | None, channels_last: bool) -> Any:
    array = np.empty(shape, dtype)
    return array, array


def element(number: Any, dtype: Any) -> tuple[bytes, Any, bool]:
    """The number's bytes in that dtype, what they stand for, and whether the dtype is exact."""
    with np.errstate(all="ignore"):
        array = np.array([number], dtype.newbyteorder("="))
    return array.tobytes(), array.item(), dtype.kind in "iub"


def current_stream(gpu: int) -> int:
    raise AssertionError("NumPy arrays are never sent to a GPU")
