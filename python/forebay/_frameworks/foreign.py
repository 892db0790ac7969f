"""Arrays that native code cannot read as they are: any but NumPy's and torch's."""

import contextlib
from typing import Any

import numpy as np

from . import Unsupported, kind_of, load
from .deferred_rows import DeferredRows

ON_HOST = (1, 3)  # DLPack's device types for pageable and pinned memory
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)


def import_array(array: Any, framework: str | None, stays_on_gpu: bool = False) -> Any:
    """Returns it as NumPy's or as `framework`'s, or None if it is to pass through as it is.

    The result may be a view. One on a GPU comes by way of the host, unless it `stays_on_gpu` and
    the framework can import it there.
    """
    if isinstance(array, DeferredRows):
        return array.gather()
    kind = kind_of(type(array))
    source: Any = None if kind == "dlpack" else load(kind)
    if source and not source.holds_numbers(array):
        return None
    if source and not (stays_on_gpu and source.can_export(array)):
        return source.to_numpy(array)
    try:
        on_host = array.__dlpack_device__()[0] in ON_HOST
    except (BufferError, TypeError):  # such as Arrow's strings
        return None
    if on_host:
        try:
            return np.from_dlpack(array)
        except _REFUSALS:
            if framework != "torch":
                return None
    if framework is None:
        library = type(array).__module__.partition(".")[0]
        raise Unsupported(
            f'is a {library} array, which Forebay cannot deliver as such. Pass framework="torch" '
            "to receive a tensor."
        )
    importer: Any = load("cupy" if framework == "cupy" else "torch")
    with source.exporting(array) if kind == "cupy" else contextlib.nullcontext(array) as exported:
        imported = importer.from_dlpack(exported)
    if stays_on_gpu and not on_host:
        # Its library may rewrite or reuse the memory as soon as the source goes on, on a stream
        # that knows nothing of the importer's. So the copy has to be finished by then.
        return importer.capture(imported)
    return importer.to_numpy(imported) if framework == "cupy" and not stays_on_gpu else imported
