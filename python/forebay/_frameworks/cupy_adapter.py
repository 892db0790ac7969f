"""CuPy, which has no host arrays. Its hand-over is torch's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import cupy

from . import Unsupported, numpy_adapter

NAME = "cupy"

_PER_THREAD_STREAM = 2


@functools.cache
def dtype_named(name: str) -> Any:
    dtype = numpy_adapter.dtype_named(name)
    is_usual = dtype.kind in "biufc" and dtype.char not in "gG" and dtype.isbuiltin == 1
    if is_usual or (name == "bfloat16" and int(cupy.__version__.partition(".")[0]) >= 14):
        return dtype
    raise Unsupported(f"has dtype {name}, which CuPy lacks. Convert it in the source.")


def own_device(device: Any) -> tuple[str, int | None] | None:
    return ("cuda", device.id) if isinstance(device, cupy.cuda.Device) else None


def gpu_count() -> int:
    try:
        return 0 if cupy.cuda.runtime.is_hip else int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError:
        return 0


def current_gpu() -> int:
    return int(cupy.cuda.runtime.getDevice()) if gpu_count() else 0


def default_gpu() -> None:
    """CuPy has no default device apart from the current one."""


def release_cache(gpu: int) -> None:
    with cupy.cuda.Device(gpu):
        if not cupy.cuda.get_current_stream().is_capturing():  # which freeing would ruin
            cupy.get_default_memory_pool().free_all_blocks()


def holds_numbers(array: Any) -> bool:
    return True


def can_export(array: Any) -> bool:
    return True


@contextlib.contextmanager
def exporting(array: Any) -> Iterator[Any]:
    """An export waits only for the current GPU's stream, and torch takes no reversed axis."""
    with array.device:
        yield array.copy() if min(array.strides, default=0) < 0 else array


def to_numpy(array: Any) -> Any:
    with array.device:
        return array.get()


def from_dlpack(array: Any) -> Any:
    return cupy.from_dlpack(array)


def capture(array: Any) -> Any:
    """A finished copy."""
    with array.device:
        copy = array.copy()
        cupy.cuda.get_current_stream().synchronize()
    return copy


def carry(array: Any, gpu: int, borrow: bool) -> Callable[[], Any]:
    # On the source's own stream, so after it wrote the array and before it writes it again.
    if array.device.id != gpu:
        array, borrow = _to_peer(array, gpu), True
    with cupy.cuda.Device(gpu):
        held = array if borrow else array.copy()
        origin = cupy.cuda.get_current_stream()
        ready = origin.record(cupy.cuda.Event(disable_timing=True))

    def deliver() -> Any:
        with cupy.cuda.Device(gpu):
            stream = cupy.cuda.get_current_stream()
            if stream.is_capturing():
                raise Unsupported("cannot be delivered to a stream that is capturing a CUDA graph.")
            stream.wait_event(ready)
            if stream.ptr == origin.ptr != _PER_THREAD_STREAM:
                return held
            # Freed memory is reused at once on the stream that allocated it, and there is no
            # record_stream. So the user gets a copy, and that stream waits for it to be made.
            copy = held.copy()
            made = stream.record(cupy.cuda.Event(disable_timing=True))
            if origin.ptr == _PER_THREAD_STREAM:  # the source's thread alone can name it
                made.synchronize()
            else:
                origin.wait_event(made)
            return copy

    return deliver


def _to_peer(array: Any, gpu: int) -> Any:
    """CuPy orders no stream of one GPU with another's, so the host does."""
    with array.device:
        array = cupy.ascontiguousarray(array).reshape(array.shape)
        cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Device(gpu):
        copy, stream = cupy.empty(array.shape, array.dtype), cupy.cuda.get_current_stream()
        copy.data.copy_from_device_async(array.data, array.nbytes, stream)
        stream.synchronize()
    return copy


def share(array: Any, rows: Any, gpu: int) -> Any:
    return array[rows] if array.device.id == gpu else _to_peer(array[rows], gpu)


def empty(shape: Any, dtype: Any, gpu: int | None, channels_last: bool) -> Any:
    with cupy.cuda.Device(gpu):
        array = cupy.empty(shape, dtype)
    return array, array.data.ptr


def current_stream(gpu: int) -> int:
    with cupy.cuda.Device(gpu):
        return int(cupy.cuda.get_current_stream().ptr)
