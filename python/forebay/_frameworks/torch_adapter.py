"""PyTorch, on the CPU and on CUDA."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.utils.dlpack

from . import Unsupported
from .torch_elsewhere import capture as capture
from .torch_elsewhere import device_name as device_name
from .torch_elsewhere import device_of_rank as device_of_rank
from .torch_elsewhere import find_device as find_device
from .torch_elsewhere import is_accelerator as is_accelerator
from .torch_elsewhere import other_accelerator as other_accelerator
from .torch_elsewhere import prepare as prepare
from .torch_elsewhere import record_stream as record_stream
from .torch_elsewhere import send as send

NAME = "torch"

_CPU = torch.device("cpu")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_IN_NUMPY = {
    getattr(torch, name): np.dtype(name).type
    for name in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    )
}
PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})


@functools.cache
def dtype_named(name: str) -> Any:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise Unsupported(f"has dtype {name}, which torch lacks. Convert it in the source.")
    return dtype


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _is_strided(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.is_cpu and _is_strided(tensor)


def expose(tensor: Any, keep_format: bool) -> tuple[Any, int, bool]:
    # Not through numpy(), which would forbid the source to resize its buffer.
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    shape, strides = tensor.shape, tensor.stride()
    channels_last = (
        keep_format
        and len(shape) in _CHANNELS_LAST
        and not tensor.is_contiguous()
        and tensor.is_contiguous(memory_format=_CHANNELS_LAST[len(shape)])
    )
    if channels_last:
        shape, strides = _channels_last_order(shape), _channels_last_order(strides)
    return (tensor, tensor.data_ptr(), shape, strides, tensor.element_size()), 0, channels_last


def _channels_last_order(axes: Any) -> tuple[int, ...]:
    return (axes[0], *axes[2:], axes[1])


def to_plain(tensor: Any) -> Any:
    """Fetches a tensor from its device, and drops its subclass."""
    if tensor.is_meta or not _is_strided(tensor):
        raise Unsupported('is not a dense tensor. Convert it in the source, or deliver to "torch".')
    return tensor.detach().cpu().as_subclass(torch.Tensor)


def carry(tensor: Any, gpu: int | None, borrow: bool) -> Callable[[], Any]:
    """torch itself moves sparse, quantised and nested tensors, subclasses, and any on a GPU."""
    if tensor.is_meta:
        return lambda: tensor
    if tensor.requires_grad:
        tensor = tensor.detach()
    if gpu is not None and tensor.is_cuda and _is_strided(tensor):
        return _carry_on_gpu(tensor, _device(gpu), borrow)
    held = tensor.clone() if tensor.is_cpu and not borrow else tensor.to(_CPU)
    return lambda: held.to(_device(gpu))


def _carry_on_gpu(tensor: Any, device: torch.device, borrow: bool) -> Callable[[], Any]:
    # On the source's own stream, so after it wrote the tensor and before it writes it again.
    held = tensor.to(device, non_blocking=True, copy=not borrow)
    ready = torch.cuda.Event()  # type: ignore[no-untyped-call]
    ready.record(torch.cuda.current_stream(device))

    def deliver() -> Any:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise Unsupported("cannot be delivered to a stream that is capturing a CUDA graph.")
        stream = torch.cuda.current_stream(device)
        stream.wait_event(ready)
        record_stream(held, stream)
        return held

    return deliver


def share(tensor: Any, rows: Any, place: Any) -> Any:
    """One device's part of a whole tensor. `place` is a GPU's index, a device or None."""
    part = tensor[rows]
    if place is not None and not (tensor.is_cpu or tensor.is_meta):
        part = part.to(_device(place) if isinstance(place, int) else place, non_blocking=True)
    if part.device != tensor.device:
        return part
    # Views count their changes together, so changing one would break autograd through the others.
    return part.clone() if rows is ... else part.data


def adopt(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array.detach() if array.requires_grad else array
    if not (array.flags.writeable and array.flags.aligned):
        return None
    try:
        return torch.from_numpy(array)
    except (TypeError, ValueError):  # its dtype, byte order or strides
        return None


def stacks_plainly(tensor: Any) -> bool:
    """Whether `torch.stack` of such tensors is a plain one that holds their numbers."""
    kind = type(tensor)
    ordinary = kind in PLAIN_TYPES or kind.__module__.startswith("torchvision.tv_tensors.")
    return ordinary and tensor.is_cpu and _is_strided(tensor) and not tensor.requires_grad


def promote(arrays: list[Any]) -> list[Any]:
    """Tensors and NumPy arrays as tensors of one dtype."""
    tensors = [from_numpy(each) if isinstance(each, np.ndarray) else each for each in arrays]
    try:
        dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    except RuntimeError as error:
        raise Unsupported(f"has several dtypes in one batch: {error}. Convert it.") from None
    tensors = [tensor.to(dtype).resolve_conj().resolve_neg() for tensor in tensors]
    plain = all(map(stacks_plainly, tensors))
    return [tensor.as_subclass(torch.Tensor) for tensor in tensors] if plain else tensors


def from_numpy(array: Any) -> Any:
    """A copy, whatever the strides and byte order."""
    native = np.array(array, array.dtype.newbyteorder("="), order="C")
    return wrap(
        native.reshape(-1).view(np.uint8), array.shape, dtype_named(array.dtype.name), False
    )


def stack(tensors: list[Any]) -> Any:
    return torch.stack(tensors)


def element(number: Any, dtype: Any) -> tuple[bytes, Any, bool]:
    tensor = torch.tensor([number], dtype=dtype, device=_CPU)
    is_exact = not (dtype.is_floating_point or dtype.is_complex)
    return bytes(tensor.view(torch.uint8).tolist()), tensor.item(), is_exact


def reduce(tensor: Any, device: str | None) -> Any:
    """How a worker pickles a tensor that is not plain."""
    if device is not None:
        return _load_onto, (pickle.dumps(tensor), device)
    kind: Any = type(tensor)
    own_ways = ("__reduce_ex__", "__torch_dispatch__", "__getstate__", "__setstate__")
    ordinary = all(
        getattr(kind, name, None) is getattr(torch.Tensor, name, None) for name in own_ways
    )
    if ordinary and tensor.is_cpu and _is_strided(tensor) and not tensor.requires_grad:
        return as_subclass, (tensor.as_subclass(torch.Tensor), kind, vars(tensor))
    return NotImplemented


def _load_onto(data: bytes, device: str) -> Any:
    tensor = pickle.loads(data)
    return tensor if tensor.is_meta else tensor.to(device)


def as_subclass(plain: Any, kind: Any, attributes: dict[str, Any]) -> Any:
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def become_worker() -> None:
    """OpenMP hangs after a fork unless it has one thread. And `default_collate`, if a collate
    function calls it, must not stack into /dev/shm."""
    torch.set_num_threads(1)
    from . import torch_private

    torch_private.stack_privately()


def defaults_to_cpu() -> bool:
    return torch.empty(0).is_cpu  # in a tenth of the time of get_default_device()


def seeder() -> Callable[[int], object]:
    return torch.default_generator.manual_seed  # torch.manual_seed takes twenty times as long


def from_dlpack(array: Any) -> Any:
    return torch.utils.dlpack.from_dlpack(array)


def wrap(memory: Any, shape: Any, dtype: Any, channels_last: bool) -> Any:
    if 0 in shape:  # frombuffer refuses an empty one
        return empty(shape, dtype, None, channels_last)[0]
    if not channels_last and (same := _IN_NUMPY.get(dtype)):  # in less than half the time
        return torch.from_numpy(np.ndarray(shape, same, memory))
    flat = torch.frombuffer(memory, dtype=dtype)
    shaped = (
        flat.view(_channels_last_order(shape)).movedim(-1, 1) if channels_last else flat.view(shape)
    )
    return shaped.detach()  # a tensor in its own right, not a view


def empty(shape: Any, dtype: Any, gpu: int | None, channels_last: bool) -> Any:
    layout = _CHANNELS_LAST[len(shape)] if channels_last else None
    # With `size` named, torch parses the call in two thirds of the time.
    tensor = torch.empty(size=shape, dtype=dtype, device=_device(gpu), memory_format=layout)
    return tensor, tensor.data_ptr()


@functools.cache
def _device(gpu: int | None) -> torch.device:
    return _CPU if gpu is None else torch.device("cuda", gpu)


def current_stream(gpu: int) -> int:
    return int(torch.cuda.current_stream(_device(gpu)).cuda_stream)


def own_device(device: Any) -> tuple[str, int | None] | None:
    if not isinstance(device, torch.device):
        return None
    is_known = device.type in ("cpu", "cuda") or is_accelerator(device.type)
    return (device.type, None if device.type == "cpu" else device.index) if is_known else None


def gpu_count() -> int:
    """The NVIDIA GPUs that this build of torch can use."""
    return torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0


def cuda_has_started() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def current_gpu() -> int:
    return torch.cuda.current_device() if cuda_has_started() else 0


def default_gpu() -> int | None:
    """The GPU that the program has made torch's default device, if any."""
    probe = torch.empty(0)
    return probe.get_device() if probe.is_cuda else None


def release_cache(gpu: int) -> None:
    if not cuda_has_started():
        return
    with torch.cuda.device(gpu):
        if not torch.cuda.is_current_stream_capturing():  # which freeing would ruin
            torch.cuda.empty_cache()
