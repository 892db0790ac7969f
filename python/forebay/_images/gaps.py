"""Finds JPEG files that lack a part of their coded data.

Where a marker comes too soon, libjpeg makes up the rest and warns, and Pillow drops the warning.
"""

import io
import itertools
from collections.abc import Callable
from typing import TypeVar

from .. import _native

_SEQUENTIAL, _LOSSLESS, _FIRST_ARITHMETIC = (0, 1), 3, 8  # as the SOF markers number them
_RESTARTS = range(0xD0, 0xD8)
_LOOK_AHEAD = b"\xff\x00" * 8  # libjpeg reads that far past what it needs
_NOISE = bytes(range(0xD5, 0, -13))  # unlike the zeros that libjpeg would use, from the first bit

_Result = TypeVar("_Result")


def load_whole(file: bytes, load: Callable[[io.BytesIO, bool], _Result]) -> _Result:
    """`load` decodes a file of any format, and is told whether it may do so at a smaller scale."""
    process, ends = _native.jpeg_runs(file)
    if len(ends) == 1 and process in _SEQUENTIAL:
        return load(_Unended(file[: ends[0]].rstrip(b"\xff") + _LOOK_AHEAD), True)
    may_reduce = process != _LOSSLESS
    result = load(io.BytesIO(file), may_reduce)
    if not ends or process >= _FIRST_ARITHMETIC:  # whose runs may rightly end early
        return result
    if load(io.BytesIO(_with_noise(file, ends)), may_reduce) != result:
        raise _gap()
    return result


class _Unended(io.BytesIO):
    """A scan with no marker after it, so that a decoder which lacks data must ask for more."""

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if size and not data:
            raise _gap()
        return data


def _with_noise(file: bytes, ends: list[int]) -> bytes:
    """Noise follows each run, and each scan gets a further run. A whole file needs neither."""
    pieces: list[bytes] = []
    restarts = 0
    for begin, end in itertools.pairwise([0, *ends]):
        pieces += file[begin:end].rstrip(b"\xff"), _NOISE  # 0xff may fill the way to a marker
        due = _RESTARTS[restarts % len(_RESTARTS)]
        if file[end + 1] == due:
            restarts += 1
        elif file[end + 1] in _RESTARTS:
            raise _gap()
        else:
            pieces += bytes([0xFF, due]), _NOISE
            restarts = 0
    return b"".join([*pieces, file[ends[-1] :]])


def _gap() -> Exception:
    return _native.BadImage(0, "is damaged (a part of it is missing). Replace or remove it.")
