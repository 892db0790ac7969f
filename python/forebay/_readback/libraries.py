"""Finds the way to take a snapshot of each type of array. No library is imported for it."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .snapshot import Arrival, Snapshot

# A module that the program may have imported, its classes, and which `from_*` module takes them.
_CLASSES = (
    ("numpy", ("ndarray",), "numpy"),
    ("torch", ("Tensor",), "torch"),
    ("jax", ("Array",), "jax"),
    ("jax.core", ("Tracer",), "jax"),
    ("jax.experimental.sparse", ("JAXSparse",), "jax"),
    ("tensorflow", ("Tensor", "Variable", "SparseTensor", "RaggedTensor"), "tensorflow"),
    ("tensorflow", ("IndexedSlices",), "tensorflow"),
    ("cupy", ("ndarray",), "cupy"),
    ("cupyx.scipy.sparse", ("spmatrix",), "cupy"),
    ("keras", ("Variable",), "keras"),
)


@functools.lru_cache(maxsize=1024)
def taker_for(kind: type) -> "Callable[[Any, Snapshot], Arrival] | None":
    """None for a type that is no array."""
    library = library_of(kind)
    if library is None:
        return None
    return importlib.import_module(f"{__package__}.from_{library}").take  # type: ignore[no-any-return]


def library_of(kind: type) -> str | None:
    for module, names, library in _CLASSES:
        if any(issubclass(kind, getattr(sys.modules.get(module), name, ())) for name in names):
            return library
    return "dlpack" if hasattr(kind, "__dlpack__") else None
