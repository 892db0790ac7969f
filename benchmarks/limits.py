"""What the machine allows: the work that no loader can avoid, done with no loader around it."""

import ctypes
import mmap
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from .model import Array, Contender, Inputs, cpus

MEMCPY = "memcpy on all threads"
HUGE_PAGE_BYTES = 2 << 20
SMALLEST_SHARED_COPY = 1 << 20


def memcpy(batches: Callable[[Inputs, int], Iterable[Inputs]]) -> Contender:
    return Contender(MEMCPY, lambda *given: parallel_copies(batches(*given)), is_limit=True)


def parallel_copies(batches: Iterable[Inputs]) -> Iterator[Inputs]:
    """Copies like-shaped batches of contiguous arrays into one set of huge pages, on all CPUs."""
    threads = cpus()
    copies: list[Array] = []
    with ThreadPoolExecutor(max(threads - 1, 1)) as pool:
        for batch in batches:
            copies = copies or [_on_huge_pages(array) for array in batch]
            for copy, array in zip(copies, batch, strict=True):
                _copy(pool, threads if array.nbytes >= SMALLEST_SHARED_COPY else 1, copy, array)
            yield copies


def _copy(pool: ThreadPoolExecutor, threads: int, copy: Array, array: Array) -> None:
    to, start, size = copy.ctypes.data, array.ctypes.data, array.nbytes
    share = -(-size // (threads * mmap.PAGESIZE)) * mmap.PAGESIZE
    own, *others = ((to + at, start + at, min(share, size - at)) for at in range(0, size, share))
    pending = [pool.submit(ctypes.memmove, *piece) for piece in others]  # it releases the GIL
    ctypes.memmove(*own)
    for each in pending:
        each.result()


def _on_huge_pages(like: Array) -> Array:
    pages = mmap.mmap(-1, like.nbytes + 2 * HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    offset = -np.frombuffer(pages, np.uint8).ctypes.data % HUGE_PAGE_BYTES
    return np.ndarray(like.shape, like.dtype, pages, offset)
