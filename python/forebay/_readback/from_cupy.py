"""CuPy's arrays, which travel as torch's do and arrive as NumPy's."""

from typing import Any

import cupy

from .._frameworks import Unsupported, cupy_adapter, load
from .snapshot import Arrival, Snapshot


def take(array: Any, snapshot: Snapshot) -> Arrival:
    if not isinstance(array, cupy.ndarray):
        raise Unsupported("is sparse. Read back its toarray(), or its indices and data.")
    if cupy.cuda.runtime.is_hip:
        on_host = cupy_adapter.to_numpy(array)
        return lambda: on_host

    def copy() -> tuple[Any, int]:
        with array.device:
            held = array.copy(order="C")  # CuPy's OutOfMemoryError is a MemoryError
        return held, held.data.ptr

    gpu = array.device.id
    return snapshot.download(
        (gpu, cupy_adapter.current_stream(gpu)),
        array.data.ptr if array.flags.c_contiguous else None,
        array.nbytes,
        (load("numpy"), array.shape, array.dtype),
        copy,
    )
