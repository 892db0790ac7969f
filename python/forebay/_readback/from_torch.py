"""torch's tensors: copied on the CPU, downloaded from NVIDIA GPUs, and fetched from elsewhere."""

import functools
from typing import Any

import torch

from .. import _native
from .._frameworks import Framework, Unsupported, load
from .._frameworks.torch_adapter import PLAIN_TYPES, as_subclass, record_stream
from .snapshot import Arrival, Snapshot

_ADAPTER: Framework = load("torch")
_CAPTURING = (
    "readback: the stream is capturing a CUDA graph, so the arrays have no values yet. Read the "
    "graph's outputs back after each replay."
)


def take(tensor: Any, snapshot: Snapshot) -> Arrival:
    _require_values(tensor)
    if tensor.is_cpu:
        held = _copy_on_host(tensor.detach() if tensor.requires_grad else tensor)
        return lambda: held
    if tensor.is_cuda and torch.version.hip is None:
        kind: Any = type(tensor)
        if kind in PLAIN_TYPES:
            return _download(tensor, snapshot)
        if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            plain, attributes = _download(tensor.as_subclass(torch.Tensor), snapshot), vars(tensor)
            return functools.partial(_as_subclass, plain, kind, dict(attributes))
    return _fetch(tensor.detach(), snapshot)


def _require_values(tensor: Any) -> None:
    if tensor.is_nested:
        raise Unsupported("is a nested tensor. Read back its unbind(), or pad it.")
    if tensor.layout is not torch.strided:
        raise Unsupported(
            f"is sparse, or otherwise not dense ({tensor.layout}). Read back its to_dense(), or "
            "its indices and values."
        )
    if tensor.is_quantized:
        raise Unsupported("is quantised. Read back its dequantize() or int_repr().")
    if tensor.is_meta:
        raise Unsupported("is on the meta device, so has no values.")


def _copy_on_host(tensor: Any) -> Any:
    if type(tensor) not in PLAIN_TYPES or tensor.nbytes < _native.BIG_LEAF_BYTES:
        return tensor.clone()
    exposed, _, channels_last = _ADAPTER.expose(tensor, True)
    return _ADAPTER.wrap(_native.snapshot(exposed), tensor.shape, tensor.dtype, channels_last)


def _download(tensor: Any, snapshot: Snapshot) -> Arrival:
    """Views that only conjugate or reorder dense memory need no kernel: the host redoes them."""
    if tensor.is_conj():
        plain = _download(tensor.detach().conj(), snapshot)
        return lambda: plain().conj_physical()
    is_dense = tensor.is_contiguous()
    if not is_dense:
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        if (in_order := tensor.detach().permute(order)).is_contiguous():
            plain, back = _download(in_order, snapshot), [order.index(i) for i in range(len(order))]
            return lambda: plain().permute(back).detach()

    gpu = tensor.get_device()
    stream = torch.cuda.current_stream(gpu)
    # If another stream allocated it, that one must not have it back before this one has read it.
    record_stream(tensor, stream)
    return snapshot.download(
        (gpu, stream.cuda_stream),
        tensor.data_ptr() if is_dense and not tensor.is_neg() else None,
        tensor.nbytes,
        (_ADAPTER, tensor.shape, tensor.dtype),
        functools.partial(_copy_on_gpu, tensor),
    )


def _copy_on_gpu(tensor: Any) -> tuple[Any, int]:
    held = _clone(tensor.detach(), torch.contiguous_format)
    return held, held.data_ptr()


def _clone(tensor: Any, layout: torch.memory_format) -> Any:
    try:
        return tensor.clone(memory_format=layout)
    except torch.cuda.OutOfMemoryError as error:  # the same class on every accelerator
        raise MemoryError(str(error)) from None


def _as_subclass(plain: Arrival, kind: Any, attributes: dict[str, Any]) -> Any:
    return as_subclass(plain(), kind, attributes)


def _fetch(tensor: Any, snapshot: Snapshot) -> Arrival:
    """Other accelerators, and subclasses that only wrap their data."""
    device = tensor.device
    backend: Any = getattr(torch, device.type, None)
    has_streams = all(hasattr(backend, name) for name in ("Stream", "current_stream", "stream"))
    if hasattr(backend, "is_current_stream_capturing"):
        with backend.device(device):
            if backend.is_current_stream_capturing():
                raise RuntimeError(_CAPTURING)
    try:
        held = _clone(tensor, torch.preserve_format)
    except MemoryError:
        on_host = tensor.cpu()
        return lambda: on_host
    if not has_streams:
        return snapshot.fetch(device, held.cpu)
    stream = backend.current_stream(device)
    record_stream(tensor, stream)
    ready = backend.Event(blocking=True) if device.type == "cuda" else backend.Event()
    ready.record(stream)

    def transfer() -> Any:
        with backend.stream(_side_stream(backend, device)):
            ready.synchronize()
            return held.cpu()

    return snapshot.fetch(device, transfer)


@functools.cache
def _side_stream(backend: Any, device: torch.device) -> Any:
    """Not that of the uploads, which would then wait behind a large result."""
    return backend.Stream(device)
