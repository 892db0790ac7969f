"""Finds the way to take a snapshot of each type of array. No library is imported for it."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._frameworks import is_array, kind_of
from .._frameworks.deferred_rows import DeferredRows

if TYPE_CHECKING:
    from .snapshot import Arrival, Snapshot

# What is no leaf of a batch, but would be wrong to pass through here: variables, which change, and
# things with no dense values. A module, its classes, and the `from_*` module for them.
_OTHERS = (
    ("jax.core", ("Tracer",), "jax"),
    ("jax.experimental.sparse", ("JAXSparse",), "jax"),
    ("tensorflow", ("Variable", "SparseTensor", "RaggedTensor", "IndexedSlices"), "tensorflow"),
    ("cupyx.scipy.sparse", ("spmatrix",), "cupy"),
    ("keras", ("Variable",), "keras"),
)


@functools.lru_cache(maxsize=1024)
def taker_for(kind: type) -> "Callable[[Any, Snapshot], Arrival] | None":
    """None for a type that is no array."""
    library = _library_of(kind)
    if library is None:
        return None
    return importlib.import_module(f"{__package__}.from_{library}").take  # type: ignore[no-any-return]


def _library_of(kind: type) -> str | None:
    if issubclass(kind, DeferredRows):
        return None  # they are on no device yet
    for module, names, library in _OTHERS:
        if any(issubclass(kind, getattr(sys.modules.get(module), name, ())) for name in names):
            return library
    framework = kind_of(kind)
    return framework if framework != "dlpack" or is_array(kind) else None
