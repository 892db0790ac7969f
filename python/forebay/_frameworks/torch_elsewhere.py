"""PyTorch on accelerators that Forebay has no driver for, such as ROCm, XPU and XLA.

Batches come as far as the host, and torch takes them on: with blocking copies, so that the host
memory is free once they return, but on a thread and a stream of their own.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .base import Device, Framework, Unavailable
from .transfer_thread import TransferThread

_WITH_STREAMS = ("cuda", "xpu")  # ROCm goes by "cuda"


class TorchSender(Framework):
    """The part of `Torch` that serves these accelerators."""

    def is_accelerator(self, kind: str) -> bool:
        """Whether it names one, which this build may or may not have."""
        try:
            return torch.device(kind).type not in ("cpu", "meta")
        except RuntimeError:
            return False

    def other_accelerator(self, kind: str) -> str | None:
        """The type of device that a `device=` of this kind means, if it is one of these."""
        if kind in ("auto", "cuda") and torch.version.hip:
            return "cuda" if torch.cuda.is_available() else None
        if kind == "auto":
            if torch.version.cuda:
                return None
            found = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
            return found.type if found else None
        if kind == "xla":
            return kind if "torch_xla" in sys.modules else None
        module = None if kind in ("cpu", "cuda") else getattr(torch, kind, None)
        return kind if module and getattr(module, "is_available", bool)() else None

    def find_device(self, kind: str, index: int | None) -> Device:
        if kind == "xla":
            return importlib.import_module("torch_xla").device(index)
        module = getattr(torch, kind)
        if index is None:
            index = module.current_device() if hasattr(module, "current_device") else 0
        elif index >= (count := module.device_count()):
            raise Unavailable(f"torch has no {kind}:{index}; it sees {count}. Name one of those")
        return torch.device(kind, index)

    def device_of_rank(self, kind: str, rank: int) -> int | None:
        """The index that "auto" means for a local rank, or None for the current device.

        These backends do not show their contexts, so a program that has started one, and keeps
        nothing on the rank's device, is taken to mean device 0.
        """
        module = getattr(torch, kind, None)
        if module is None or kind not in _WITH_STREAMS:
            return None
        own = rank % int(module.device_count())
        if module.is_initialized() and (module.current_device() or not module.memory_reserved(own)):
            return None
        return own

    def capture(self, array: Tensor, borrow: bool = False) -> Tensor:
        copy = array if borrow else array.detach().clone()
        if copy.device.type in _WITH_STREAMS:  # the consumer may be on another stream
            getattr(torch, copy.device.type).current_stream(copy.device).synchronize()
        return copy

    def send(
        self, arrays: Sequence[Tensor], devices: Sequence[torch.device], transfers: TransferThread
    ) -> Callable[[], Sequence[Tensor]]:
        if devices[0].type not in _WITH_STREAMS:
            moved = list(map(_move, arrays, devices))
            return lambda: moved
        module = getattr(torch, devices[0].type)
        uploaded = transfers.start(lambda: list(map(_upload, arrays, devices)))

        def finish() -> list[Tensor]:
            results = list(map(_move, uploaded(), devices))
            for result, device in zip(results, devices, strict=True):
                if result.layout is torch.strided and result.device == device:
                    record_stream(result, module.current_stream(device))
            return results

        return finish


def record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    """Keeps torch from reusing the tensor's memory before the stream's work so far has run."""
    try:
        tensor.record_stream(stream)
    except RuntimeError:
        # The cudaMallocAsync backend refuses another library's memory, which the usual one ignores.
        if tensor.untyped_storage().resizable():
            raise


def _move(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if tensor.is_meta else tensor.to(device)


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Anything but a plain tensor on the host is left for the consumer's stream."""
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return tensor
    module = getattr(torch, device.type)
    with module.device(device), module.stream(_side_stream(device)):
        return tensor.to(device)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    stream: torch.Stream = getattr(torch, device.type).Stream(device)
    return stream
