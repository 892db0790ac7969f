"""Chooses the GPUs that a pipeline's lane uploads to. Creates no CUDA context."""

from collections.abc import Sequence
from typing import Any

from . import _native
from ._devices import Device
from ._frameworks import imported


def for_carriers(
    operation: str, devices: Sequence[Device], framework: str | None
) -> tuple[int, ...]:
    """For torch or CuPy, whichever the batches may hold. Reads this thread's current GPU."""
    kind = devices[0].kind
    if framework == "numpy" or kind not in ("auto", "cuda"):
        return ()
    users = [imported(each) for each in ([framework] if framework else ["torch", "cupy"])]
    user = next((each for each in users if each and each.gpu_count()), None)
    torch = users[0] if framework != "cupy" else None
    if user is None and torch and torch.other_accelerator(kind):
        return ()
    if kind == "auto" and framework != "cupy" and user is None:
        # The source may yet import torch.
        return (0,) if framework is None and not torch and sees_gpu(operation) else ()
    current = user.current_gpu() if user else 0
    return _require(
        operation, [current if each.number is None else each.number for each in devices]
    )


def for_slots(operation: str, sender: Any, devices: Sequence[Any]) -> tuple[int, ...]:
    """For JAX or TensorFlow, if all these devices of theirs are the driver's GPUs."""
    gpus = list(map(sender.cuda_index, devices))
    return () if None in gpus else _require(operation, gpus)


def sees_gpu(operation: str) -> bool:
    try:
        _native.require_gpu(operation, 0)
    except RuntimeError:
        return False
    return True


def _require(operation: str, gpus: Sequence[int]) -> tuple[int, ...]:
    if len(gpus) > _native.MOST_GPUS:
        raise ValueError(f"{operation}: list at most {_native.MOST_GPUS} GPUs.")
    for gpu in gpus:
        _native.require_gpu(operation, gpu)
    return tuple(gpus)
