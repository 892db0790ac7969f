"""CuPy's arrays, which travel as torch's do and arrive as NumPy's."""

import sys
from typing import Any

from .._frameworks import Unsupported, load
from .snapshot import Arrival, Snapshot


def take(array: Any, snapshot: Snapshot) -> Arrival:
    cupy: Any = sys.modules["cupy"]
    if not isinstance(array, cupy.ndarray):
        raise Unsupported("is sparse. Read back its toarray(), or its indices and data.")

    def copy() -> tuple[Any, int]:
        held = array.copy(order="C")  # CuPy's OutOfMemoryError is a MemoryError
        return held, held.data.ptr

    with array.device:
        stream = cupy.cuda.get_current_stream()
        if getattr(getattr(cupy.cuda, "runtime", None), "is_hip", False):
            return _fetch(cupy, copy()[0], stream, snapshot)
        return snapshot.download(
            (array.device.id, stream.ptr),
            array.data.ptr if array.flags.c_contiguous else None,
            array.nbytes,
            (load("numpy"), array.shape, array.dtype),
            copy,
        )


def _fetch(cupy: Any, held: Any, stream: Any, snapshot: Snapshot) -> Arrival:
    """On ROCm."""
    ready = cupy.cuda.Event(block=True, disable_timing=True)
    ready.record(stream)

    def transfer() -> Any:
        with held.device, cupy.cuda.Stream(non_blocking=True):
            ready.synchronize()
            return held.get()

    return snapshot.fetch(("cupy", held.device.id), transfer)
