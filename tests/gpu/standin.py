"""Takes the place of tests/standin/standin.py on a real GPU, where races must be provoked.

Each step and fill waits behind a real kernel, so that its stream runs late. What a real driver
cannot do is absent, and `selection` leaves out the tests that name it.
"""

import contextlib
import ctypes
import functools
import random
import zlib
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from forebay._tools import gpus

__all__ = ["capturing", "drain", "fill", "reset", "schedule_late", "schedule_random", "step"]
__all__ += ["step_result", "violations"]

_LATE_LAUNCHES = 4
_DEVICE_ORDINAL, _NON_BLOCKING, _BLOCKING_SYNC = 9, 1, 1
_PATTERN_BYTES = 1 << 18

_library = ctypes.CDLL("libcuda.so.1")
_random = None
_steps = []  # (gpu, the copy that a step made)
_ends = []  # (gpu, event) behind each step and fill


def _call(name, *arguments):
    if error := getattr(_library, name)(*arguments):
        raise RuntimeError(f"{name} returned {error}")


@functools.cache
def _context(gpu):
    context, device = c_void_p(), c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), gpu)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextlib.contextmanager
def _on(gpu):
    _call("cuCtxPushCurrent_v2", _context(gpu))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _gpu_of(address):
    gpu = c_int()
    answers = (c_void_p * 1)(ctypes.addressof(gpu))
    _call("cuPointerGetAttributes", 1, (c_int * 1)(_DEVICE_ORDINAL), answers, c_uint64(address))
    return gpu.value


@functools.cache
def _own_stream(gpu):
    stream = c_void_p()
    _call("cuStreamCreate", byref(stream), _NON_BLOCKING)
    return stream


def _allocate(size):
    address = c_uint64()
    _call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
    return address


@functools.cache
def _pattern(gpu, value):
    address, data = _allocate(_PATTERN_BYTES), bytes([value]) * _PATTERN_BYTES
    _call("cuMemcpyHtoDAsync_v2", address, data, c_size_t(len(data)), _own_stream(gpu))
    _call("cuStreamSynchronize", _own_stream(gpu))
    return address.value


def _run_late(gpu, stream, copies):
    gpus.rig(gpu).step(stream, _random.randrange(3) if _random else _LATE_LAUNCHES)
    for to, source, size in copies:
        arguments = c_uint64(to), c_uint64(source), c_size_t(size), c_void_p(stream)
        _call("cuMemcpyDtoDAsync_v2", *arguments)
    event = c_void_p()
    _call("cuEventCreate", byref(event), _BLOCKING_SYNC)
    _call("cuEventRecord", event, c_void_p(stream))
    _ends.append((gpu, event))
    return event


def schedule_late():
    global _random
    _random = None


def schedule_random(seed):
    global _random
    _random = random.Random(seed)


def step(stream, address, size):
    if size == 0:
        return None
    with _on(gpu := _gpu_of(address)):
        copy = _allocate(size)
        _steps.append((gpu, copy))
        return gpu, copy, size, _run_late(gpu, stream, [(copy.value, address, size)])


def step_result(ticket):
    if ticket is None:
        return zlib.crc32(b"")
    gpu, copy, size, event = ticket
    data = ctypes.create_string_buffer(size)
    with _on(gpu):
        _call("cuEventSynchronize", event)
        _call("cuMemcpyDtoHAsync_v2", data, copy, c_size_t(size), _own_stream(gpu))
        _call("cuStreamSynchronize", _own_stream(gpu))
    return zlib.crc32(data)


def fill(stream, address, size, value):
    with _on(gpu := _gpu_of(address)):
        pattern, starts = _pattern(gpu, value), range(0, size, _PATTERN_BYTES)
        copies = [(address + at, pattern, min(_PATTERN_BYTES, size - at)) for at in starts]
        _run_late(gpu, stream, copies)


def drain():
    for gpu, event in _ends:
        with _on(gpu):
            _call("cuEventSynchronize", event)


def reset():
    drain()
    schedule_late()
    for name, held in (("cuEventDestroy_v2", _ends), ("cuMemFree_v2", _steps)):
        while held:
            gpu, handle = held.pop()
            with _on(gpu):
                _call(name, handle)


def violations():
    """A real driver reports none: here a race shows as wrong bytes. A rehearsal's driver does."""
    if not gpus.are_simulated():
        return []
    text = ctypes.create_string_buffer(1 << 17)
    _library.standin_take_violations(text, c_size_t(len(text)))
    return text.value.decode().splitlines()


@contextlib.contextmanager
def capturing(stream):
    _call("cuStreamBeginCapture_v2", c_void_p(stream), 0)
    try:
        yield
    finally:
        error = _library.cuStreamEndCapture(c_void_p(stream), byref(c_void_p()))
    if error:
        raise RuntimeError(f"cuStreamEndCapture returned {error}")
