"""NumPy's arrays are copied at once."""

from typing import Any

import numpy as np

from .. import _native
from .._frameworks import numpy_adapter
from .snapshot import Arrival, Snapshot


def take(array: Any, snapshot: Snapshot) -> Arrival:
    held = copy(array)
    return lambda: held


def copy(array: Any) -> Any:
    if not numpy_adapter.is_plain(array):
        return array.copy()
    if array.nbytes < _native.BIG_LEAF_BYTES:
        return np.array(array, order="C")
    return numpy_adapter.wrap(_native.snapshot(array), array.shape, array.dtype, False)
