"""Carries each framework's thread-local settings to the thread that runs a user's source."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Restore = Callable[[], contextlib.AbstractContextManager[None]]


def thread_state() -> Restore:
    """Notes this thread's modes, devices and streams. The result gives them to another."""
    states = [note() for name, note in _FRAMEWORKS.items() if sys.modules.get(name)]

    @contextlib.contextmanager
    def restore() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for state in states:
                stack.enter_context(state())
            yield

    return restore


def _torch() -> Restore:
    import torch

    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    casts = [
        (kind, torch.get_autocast_dtype(kind))
        for kind in ("cpu", "cuda")
        if hasattr(torch, "get_autocast_dtype") and torch.is_autocast_enabled(kind)
    ]
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    @contextlib.contextmanager
    def restore() -> Iterator[None]:
        # Selecting a device makes a context on it, so leave the defaults alone.
        if stream is not None and (stream.device.index != 0 or stream.cuda_stream != 0):
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.inference_mode(inference))
            modes.enter_context(torch.set_grad_enabled(grad))
            for kind, dtype in casts:  # with no cache of weights, which would last the whole pass
                modes.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            yield

    return restore


def _cupy() -> Restore:
    import cupy

    try:  # asking for its device would start the driver, which a fork cannot survive
        if not cupy.cuda.driver.ctxGetCurrent():
            return contextlib.nullcontext
    except RuntimeError:
        return contextlib.nullcontext
    device, stream = cupy.cuda.Device(cupy.cuda.runtime.getDevice()), cupy.cuda.get_current_stream()

    @contextlib.contextmanager
    def restore() -> Iterator[None]:
        device.use()  # leaving a `with` would select GPU 0 again, and so make a context on it
        stream.use()
        yield

    return restore


_FRAMEWORKS = {"torch": _torch, "cupy": _cupy}
