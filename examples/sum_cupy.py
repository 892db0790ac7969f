"""Sums chunks on the GPU with CuPy, while the next ones are made and uploaded. Needs a GPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import forebay as fb


def chunks() -> Iterator[Any]:
    buffer = np.empty((256, 1024), np.float32)
    for number in range(20):
        buffer[:] = number  # refilling it is safe
        yield buffer


if __name__ == "__main__":
    sums = [chunk.sum() for chunk in fb.prefetch(chunks, "cuda", framework="cupy")]
    print("total:", sum(map(int, sums)))
