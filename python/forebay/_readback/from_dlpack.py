"""Arrays of other libraries, read through DLPack."""

import functools
from typing import Any

import numpy as np

from .. import _native
from .._frameworks import Unsupported, imported, load
from .._frameworks.foreign import ON_HOST
from . import from_numpy
from .libraries import taker_for
from .snapshot import Arrival, Snapshot


def take(array: Any, snapshot: Snapshot) -> Arrival:
    try:
        on_host = array.__dlpack_device__()[0] in ON_HOST
    except (BufferError, TypeError):  # it holds no numbers, such as Arrow's strings
        return lambda: array
    if on_host:
        try:
            return from_numpy.take(np.from_dlpack(array), snapshot)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Unsupported(f"cannot be read by NumPy: {error}. Convert it first.") from None

    importer = imported("cupy") or imported("torch")
    if importer is None:
        raise Unsupported(
            f"is a {type(array).__name__} on a device. Import torch or CuPy, which can read it."
        )
    view = importer.from_dlpack(array)
    # Its library may rewrite it next, on a stream that knows nothing of the one that reads it.
    snapshot.held.append(view)
    snapshot.must_wait = True
    take_view: Any = taker_for(type(view))  # type: ignore[arg-type]
    arrival = take_view(view, snapshot)
    return lambda: np.asarray(arrival())


def download(private: Any, dtype: Any, gpu: int, snapshot: Snapshot) -> Arrival | None:
    """For a copy that nothing will change, whose library shows no stream. None unless row-major."""
    stream = _intake(gpu)
    capsule = private.__dlpack__(stream=stream)
    address = _native.dense_address(capsule, gpu)
    if address is None:
        return None
    layout = load("numpy"), tuple(private.shape), dtype
    return snapshot.download(
        (gpu, stream), None, private.nbytes, layout, lambda: (capsule, address)
    )


@functools.cache
def _intake(gpu: int) -> int:
    """The library makes it wait for the array. On the downloader's own, that would delay others."""
    return _native.new_stream("readback", gpu)
