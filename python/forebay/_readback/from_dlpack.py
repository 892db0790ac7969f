"""Arrays of other libraries, read through DLPack."""

import sys
from typing import Any

import numpy as np

from .._frameworks import Unsupported
from . import from_numpy
from .libraries import taker_for
from .snapshot import Arrival, Snapshot

_ON_HOST = (1, 3)  # DLPack's device types for pageable and pinned memory


def take(array: Any, snapshot: Snapshot) -> Arrival:
    try:
        on_host = array.__dlpack_device__()[0] in _ON_HOST
    except (BufferError, TypeError):  # it holds no numbers, such as Arrow's strings
        return lambda: array
    if on_host:
        try:
            return from_numpy.take(np.from_dlpack(array), snapshot)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Unsupported(f"cannot be read by NumPy: {error}. Convert it first.") from None

    importer: Any = sys.modules.get("cupy") or sys.modules.get("torch")
    if importer is None:
        raise Unsupported(
            f"is a {type(array).__name__} on a device. Import torch or CuPy, which can read it."
        )
    view = importer.from_dlpack(array)
    snapshot.held.append(view)  # its own library knows nothing of the stream that reads it
    take_view: Any = taker_for(type(view))  # type: ignore[arg-type]
    arrival = take_view(view, snapshot)
    return lambda: np.asarray(arrival())
