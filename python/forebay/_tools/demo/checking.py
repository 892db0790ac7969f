"""No time is shown for loops that saw different data."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Batch = tuple[Array, Array]  # images and labels


class DifferentDataError(RuntimeError):
    pass


def check_same_data(name: str, checksums: Iterable[int]) -> None:
    if len(set(checksums)) != 1:
        raise DifferentDataError(f"{name}: the loops saw different data.")
