"""`open_npy`: the rows of a `.npy` file, read natively."""

import io
import math
import os
import stat
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from .. import _native
from .._frameworks.numpy_adapter import swap_unit

OPERATION = "open_npy"


def open_npy(
    path: "str | bytes | os.PathLike[Any]", page_cache: bool | Literal["auto"] = "auto"
) -> "NpyFile":
    """Opens a `.npy` file for `Arrays` or `Loader`, and reads only its header.

    Args:
        path: The file. It may be in Fortran order or the other byte order.
        page_cache: With False, reading leaves the page cache as it was. "auto" does so for a file
            of over half the memory that the process may use.
    """
    return NpyFile(path, page_cache)


class NpyFile:
    """What `open_npy` returns: a read-only array, indexed along its first axis.

    Indexing gives copies. If the file shrinks while in use, reading raises `OSError`.
    """

    def __init__(
        self, path: "str | bytes | os.PathLike[Any]", page_cache: bool | Literal["auto"] = "auto"
    ) -> None:
        if not isinstance(page_cache, bool | np.bool_) and page_cache != "auto":
            raise ValueError(
                f'{OPERATION}: page_cache is {page_cache!r}. Give True, False or "auto".'
            )
        if not isinstance(path, str | bytes | os.PathLike):
            raise TypeError(
                f"{OPERATION}: the path is a {type(path).__name__}. Give a file's path."
            )
        self._path = os.path.join(os.getcwd(), os.fsdecode(path))
        self._name = repr(os.fsdecode(path))
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        with open(
            path, "rb", 0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
        ) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise ValueError(f"{OPERATION}: {self._name} is not a regular file.")
            os.set_blocking(file.fileno(), True)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead just now
            self._shape, fortran_order, stored = self._read_header(file)
            header = os.pread(file.fileno(), file.tell(), 0)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_NORMAL)
            self._check(stored, status.st_size - len(header))

            swapped = not stored.isnative and stored.kind in "fiuc"
            self._dtype: np.dtype[Any] = stored.newbyteorder("=") if swapped else stored
            fits = status.st_size <= _native.allowance()[1] // 2
            self._page_cache = fits if isinstance(page_cache, str) else bool(page_cache)
            self._rows = _native.Rows.in_file(
                OPERATION,
                os.dup(file.fileno()),
                self._name,
                header,
                self._shape,
                stored.itemsize,
                swap_unit(stored) if swapped else 0,
                fortran_order and len(self._shape) > 1,
                self._page_cache,
            )

    def _read_header(self, file: BinaryIO | io.FileIO) -> tuple[tuple[int, ...], bool, Any]:
        try:
            version = npy.read_magic(file)
            if version not in ((1, 0), (2, 0), (3, 0)):
                raise ValueError(f"its format version is {version}")
            read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = read(file)
            if version == (3, 0) and not repr(dtype).isascii():
                raise ValueError("its fields' names are not ASCII")
        except OSError:
            raise
        except Exception as error:  # the header is Python source, which fails in many ways
            raise ValueError(
                f"{OPERATION}: {self._name} cannot be read as a .npy file: {error}. Write it with "
                "np.save; an .npz must be unpacked first."
            ) from None
        return tuple(map(int, shape)), fortran_order, dtype

    def _check(self, dtype: Any, size: int) -> None:
        needed = math.prod(self._shape) * dtype.itemsize
        if dtype.hasobject:
            problem = "holds Python objects, which are pickled. Save an array of numbers"
        elif not self._shape or not all(0 <= extent < 2**63 for extent in self._shape):
            problem = f"has the shape {self._shape}, so no rows. Save an array with a first axis"
        elif size < needed:
            problem = (
                f"is truncated: an array of shape {self._shape} and dtype {dtype} needs "
                f"{needed:,} bytes, and it has {size:,}. Copy or write it again"
            )
        else:
            return
        raise ValueError(f"{OPERATION}: {self._name} {problem}.")

    @property
    def path(self) -> str:
        """The file's absolute path."""
        return self._path

    @property
    def shape(self) -> tuple[int, ...]:
        """The whole array's shape."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """As rows are delivered: numbers are in native byte order."""
        return self._dtype

    @property
    def page_cache(self) -> bool:
        """Whether reads go through the page cache."""
        return self._page_cache

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if not all(map(_is_basic_index, rest)):
            raise IndexError(f"{OPERATION}: only the first axis takes arrays. Index the result.")
        ids = self._ids(first)
        rows = np.empty((*ids.shape, *self._shape[1:]), self._dtype)
        self._rows.read(ids.ravel(), rows)
        return rows[(slice(None),) * ids.ndim + tuple(rest)] if rest or not rows.ndim else rows

    def _ids(self, key: Any) -> NDArray[np.int64]:
        length = len(self)
        if isinstance(key, slice):
            return np.arange(*key.indices(length), dtype=np.int64)
        ids = np.asarray(key)
        if ids.dtype == bool and ids.shape == (length,):
            return np.flatnonzero(ids)
        if ids.size and ids.dtype.kind not in "iu":
            raise IndexError(f"{OPERATION}: {key!r} is no index. Give integers, a slice or a mask.")
        if (outside := ids[(ids < -length) | (ids >= length)]).size:
            raise IndexError(
                f"{OPERATION}: {self._name} has {length} rows, so no row {outside[0]}."
            )
        ids = ids.astype(np.int64)
        return np.where(ids < 0, ids + length, ids)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"{OPERATION}: {self._name} cannot become an array without a copy.")
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> Any:
        return reopen, (self._path, self._page_cache, self._shape, self._dtype)

    def __repr__(self) -> str:
        return f"<forebay.NpyFile {self._name}, shape={self._shape}, dtype={self._dtype}>"


def _is_basic_index(part: Any) -> bool:
    return part is ... or (isinstance(part, slice | int | np.integer) and type(part) is not bool)


def reopen(path: str, page_cache: bool, shape: tuple[int, ...], dtype: Any) -> NpyFile:
    file = NpyFile(path, page_cache)
    if (file.shape, file.dtype) != (shape, dtype):
        raise OSError(f"{OPERATION}: {path!r} was overwritten with another array while in use.")
    return file
