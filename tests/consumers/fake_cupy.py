"""As much of CuPy as Forebay calls, over the stand-in driver.

CuPy links the CUDA runtime statically, so the stand-in cannot answer for it. This one is made of
torch's tensors and streams. Like CuPy's pool, torch's reuses freed memory at once on the stream
that allocated it, and nothing here calls `record_stream`.
"""

import contextlib
import ctypes
import math
import threading
import types

import numpy as np
import torch

import standin

__version__ = "13.6.0"
_driver = ctypes.CDLL("libcuda.so.1")


def copy_on_device(to, source, size, stream):
    address = ctypes.c_uint64
    arguments = address(to), address(source), ctypes.c_size_t(size), ctypes.c_void_p(stream)
    assert _driver.cuMemcpyDtoDAsync_v2(*arguments) == 0


class Device:
    def __init__(self, id):
        self.id, self._scopes = id, []

    def __enter__(self):
        self._scopes.append(torch.cuda.device(self.id))
        self._scopes[-1].__enter__()

    def __exit__(self, *exception):
        self._scopes.pop().__exit__(*exception)

    def use(self):
        torch.cuda.set_device(self.id)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.inner = torch.cuda.Event(blocking=True)

    def synchronize(self):
        self.inner.synchronize()


class Stream:
    def __init__(self, inner):
        self.inner, self.ptr, self.synchronize = inner, inner.cuda_stream, inner.synchronize

    def use(self):
        torch.cuda.set_stream(self.inner)

    def record(self, event):
        event.inner.record(self.inner)
        return event

    def wait_event(self, event):
        self.inner.wait_event(event.inner)

    def is_capturing(self):
        return torch.cuda.is_current_stream_capturing()


class ndarray:  # noqa: N801
    def __init__(self, raw, shape, dtype):
        self.raw, self.shape, self.dtype = raw, tuple(shape), np.dtype(dtype)
        self.nbytes, self.ndim, self.device = raw.nbytes, len(shape), Device(raw.device.index)
        self.strides = (self.dtype.itemsize,)
        self.flags = types.SimpleNamespace(c_contiguous=True)
        self.data = types.SimpleNamespace(
            ptr=raw.data_ptr(),
            copy_from_device_async=lambda source, size, stream: copy_on_device(
                raw.data_ptr(), source.ptr, size, stream.ptr
            ),
        )

    def __dlpack__(self, **options):
        """Like CuPy's, it orders the importer only after the current GPU's stream."""
        assert self.device.id == torch.cuda.current_device()
        assert self.strides[0] > 0, "torch refuses negative strides"
        return self.raw.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.raw.__dlpack_device__()

    def __getitem__(self, rows):
        if rows is ...:
            return self
        row = self.nbytes // self.shape[0]
        raw = self.raw[rows.start * row : rows.stop * row]
        return ndarray(raw, (rows.stop - rows.start, *self.shape[1:]), self.dtype)

    def reshape(self, shape):
        return ndarray(self.raw, shape, self.dtype)

    def copy(self, order="C"):
        copy = empty(self.shape, self.dtype)
        copy.raw.copy_(self.raw, non_blocking=True)
        return copy

    def fill(self, value):
        """Every byte gets the value."""
        standin.fill(torch.cuda.current_stream().cuda_stream, self.data.ptr, self.nbytes, value)

    def get(self):
        return self.raw.cpu().numpy().view(self.dtype).reshape(self.shape)

    def sum(self):
        return self.get().sum(dtype=np.float64)


def empty(shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return ndarray(torch.empty(size, dtype=torch.uint8, device="cuda"), shape, dtype)


def from_dlpack(array):
    raw = torch.from_dlpack(array)
    return ndarray(raw, raw.shape, np.uint8)


def get_default_memory_pool():
    return types.SimpleNamespace(free_all_blocks=torch.cuda.empty_cache)


def ascontiguousarray(array):
    return array


_local = threading.local()


def get_allocator():
    return getattr(_local, "allocator", empty)


@contextlib.contextmanager
def using_allocator(allocator):
    before, _local.allocator = get_allocator(), allocator
    yield
    _local.allocator = before


cuda = types.SimpleNamespace(
    get_allocator=get_allocator,
    using_allocator=using_allocator,
    Device=Device,
    Event=Event,
    get_current_stream=lambda: Stream(torch.cuda.current_stream()),
    driver=types.SimpleNamespace(ctxGetCurrent=torch.cuda.is_initialized),
    runtime=types.SimpleNamespace(
        is_hip=False, getDeviceCount=torch.cuda.device_count, getDevice=torch.cuda.current_device
    ),
)
