"""A table's rows, apart from where it delivers them: all that other processes know of it."""

import math
import os
import warnings
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._feeds.native import rows_in_memory
from .._frameworks import Unsupported, foreign, is_array, kind_of, load, owner_of
from .._loading.npy import NpyFile, reopen
from . import OPERATION

_HEAVY_FORK_BYTES = 1 << 30

_sources: "weakref.WeakValueDictionary[int, Source]" = weakref.WeakValueDictionary()
deferring: "weakref.WeakSet[Source]" = weakref.WeakSet()  # while empty, no batch has deferred rows


class Contents(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    dtype_name: str | None  # None unless it holds numbers, which alone can leave the host
    kind: str  # the framework whose array it was
    file: tuple[str, bool] | None  # its path, and whether to use the page cache


def open_rows(given: Any) -> tuple[Contents, _native.Rows]:
    """Copies nothing that is an array already."""
    if isinstance(given, str | bytes | os.PathLike):
        given = NpyFile(given)
    if isinstance(given, NpyFile):
        name = given.dtype.name if given.dtype.kind in "fiubc" else None
        file = given.path, given.page_cache
        return Contents(given.shape, given.dtype, name, "numpy", file), given._rows

    array, kind = _as_array(given), kind_of(type(given))
    shape, dtype, adapter = tuple(array.shape), array.dtype, load(owner_of(type(array)))
    if not adapter.is_plain(array):
        rows = _native.Rows.in_memory(OPERATION, array.view(), 0)
        return Contents(shape, dtype, None, "numpy", None), rows
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    kind = adapter.NAME if kind == "dlpack" else kind
    contents = Contents(shape, dtype, adapter.dtype_name(dtype), kind, None)
    return contents, rows_in_memory(OPERATION, array)


def _as_array(given: Any) -> Any:
    """NumPy's own array, or a plain tensor."""
    owner, problem = owner_of(type(given)), None
    try:
        if owner == "torch" and not given.is_cpu:
            raise Unsupported(f"is on {given.device}. Call .cpu() on it, or index it there.")
        if isinstance(given, np.ma.MaskedArray):
            raise Unsupported("has a mask. Fill it first.")
        array = given
        if owner == "dlpack" and is_array(type(given)):
            array = foreign.import_array(given, "numpy")
        if owner_of(type(array)) == "torch":
            torch: Any = load("torch")
            array = torch.to_plain(array)
        else:
            array = np.asarray(given if array is None else array)
    except Unsupported as refusal:
        raise TypeError(f"{OPERATION}: the array {refusal}") from None
    if not array.shape:
        problem = "no first axis"
    elif isinstance(array, np.ndarray) and array.dtype.hasobject:
        problem = "Python objects in it"
    if problem:
        raise TypeError(
            f"{OPERATION}: the table is a {type(given).__name__} with {problem}. Give a dense "
            "array with a row for each id, or the path of a .npy file."
        )
    return array


class Source:
    """It pickles as its id and a description. Only a file can be read where that arrives."""

    def __init__(self, contents: Contents, number: int, home: int, core: _native.Table | None):
        self.contents, self.id, self.home, self.core = contents, number, home, core
        self.shape, self.dtype, self.dtype_name = contents[:3]
        self.closed = self.has_warned_of_forks = False
        _sources[number] = self

    def check_open(self) -> None:
        if self.closed:
            raise _native.Closed(f"{OPERATION}: the table is closed. Make a new one.")

    def close(self) -> None:
        self.closed = True
        if self.core is not None:
            self.core.close()

    def is_known_to_parent(self) -> bool:
        """In a worker: whether its rows can travel as ids."""
        return self.dtype_name is not None and self.home != os.getpid()

    def read(self, ids: NDArray[np.int64], kind: str) -> Any:
        """On the host: as a tensor for "torch", if they are numbers, or else as NumPy's."""
        self.check_open()
        if self.core is None:
            raise RuntimeError(
                f"{OPERATION}: this table's rows are in the memory of process {self.home}, and "
                "are never pickled. In a worker, return table.rows(ids), or start it with fork. "
                "Elsewhere, make the table in this process, or from a .npy file."
            )
        adapter = load("torch" if kind == "torch" and self.dtype_name else "numpy")
        try:
            dtype = adapter.dtype_named(self.dtype_name) if self.dtype_name else self.dtype
        except Unsupported as problem:
            raise TypeError(f"{OPERATION}: the table {problem}") from None
        shape = (*ids.shape, *self.shape[1:])
        size = math.prod(shape) * dtype.itemsize
        if size >= _native.BIG_LEAF_BYTES:
            target = _native.pooled_memory(OPERATION, size)
            rows = adapter.wrap(target, shape, dtype, False)
        else:
            rows, target = adapter.empty(shape, dtype, None, False)
        self.core.read(ids.ravel(), target)
        return rows

    def __reduce__(self) -> Any:
        return _find_source, (self.contents, self.id, self.home)


def _find_source(contents: Contents, number: int, home: int) -> Source:
    if (known := _sources.get(number)) is not None:
        return known
    core = None
    if contents.file:
        rows = reopen(*contents.file, contents.shape, contents.dtype)._rows
        core = _native.Table(OPERATION, rows, number, None, 0, 0, None)
    return Source(contents, number, home, core)


def _warn_of_fork() -> None:
    for reference in _sources.valuerefs():
        source = reference()
        if source is None or source.has_warned_of_forks or source.core is None:
            continue
        size = math.prod(source.shape) * source.dtype.itemsize
        if size >= _HEAVY_FORK_BYTES and source.core.burdens_forks():
            source.has_warned_of_forks = True
            warnings.warn(
                f"{OPERATION}: each fork copies the {size / 2**30:.1f} GiB of this table, which is "
                "pinned for direct reads. Put it in shared memory (tensor.share_memory_()), start "
                'workers with "spawn", or pass method="staged".',
                stacklevel=2,
            )


os.register_at_fork(before=_warn_of_fork)
