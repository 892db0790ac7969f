"""Arrays of libraries that Forebay has no adapter for, read through DLPack."""

from typing import Any

import numpy as np

from . import Unsupported, load

_ON_HOST = (1, 3)  # DLPack's device types for pageable and pinned memory
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")


def import_array(array: Any, framework: str | None, needs_gpu: bool) -> Any:
    """Returns a NumPy or torch view of it, or None if it is to pass through as it is."""
    library = type(array).__module__.partition(".")[0]
    if framework is None and library in _IMMUTABLE and not needs_gpu:
        return None
    if library == "tensorflow" and not _holds_numbers(array.dtype):
        return None  # asking it for a capsule would abort the process
    try:
        on_host = array.__dlpack_device__()[0] in _ON_HOST
    except (BufferError, TypeError):  # such as Arrow's strings
        return None
    if framework is None and (library in _IMMUTABLE or not on_host):
        raise Unsupported(
            f'is a {library} array, which Forebay cannot deliver as such. Pass framework="torch" '
            "to receive a tensor."
        )
    if on_host:
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError, TypeError, ValueError):
            if framework != "torch":
                return None
    adapter: Any = load("torch")
    return adapter.from_dlpack(array)


def _holds_numbers(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool)
