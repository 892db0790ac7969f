"""TensorFlow, in eager mode. A big host leaf becomes a tensor in place, through DLPack."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .. import _native
from . import Unavailable, Unsupported, numpy_adapter
from .slots_adapter import DLPACK_DTYPES
from .transfer_thread import TransferThread

NAME = "tensorflow"

_HOST = "/device:CPU:0"
_DEVICE_TYPES = (tf.DeviceSpec, tf.config.LogicalDevice, tf.config.PhysicalDevice)


@functools.cache
def dtype_named(name: str) -> Any:
    dtype = numpy_adapter.dtype_named(name)
    try:
        if tf.as_dtype(dtype).name == name:  # it takes some dtypes for others of their size
            return dtype
    except TypeError:
        pass
    raise Unsupported(f"has dtype {name}, which TensorFlow lacks. Convert it in the source.")


# Devices


def own_device(device: Any) -> tuple[str, int | None] | None:
    """The kind and the index of one of TensorFlow's own device objects or names."""
    if isinstance(device, _DEVICE_TYPES):
        device = device.to_string() if isinstance(device, tf.DeviceSpec) else device.name
    elif not (isinstance(device, str) and (device.startswith("/") or device[:3].isupper())):
        return None
    try:
        spec = tf.DeviceSpec.from_string(device.replace("physical_", ""))
    except ValueError:
        return None
    kind = (spec.device_type or "").lower()
    return ("cuda" if kind == "gpu" else kind, spec.device_index) if kind else None


def find_device(kind: str, index: int | None) -> Any:
    if kind == "auto":  # where an operation runs now
        found = own_device(tf.add(0.0, 0.0).device) if tf.executing_eagerly() else None
        kind, index = found or ("cpu", 0)
    device_type = "GPU" if kind == "cuda" else kind.upper()
    name = f"/device:{device_type}:{index or 0}"
    if name == _HOST:
        return name
    known = [device.name for device in tf.config.list_logical_devices()]
    for each in known:
        if each.endswith(name):
            return each
    raise Unavailable(f"TensorFlow has no {name}; it has {known}. Name one of those")


def device_name(device: Any) -> Any:
    return "cpu" if device == _HOST else "{}:{}".format(*own_device(device) or ())


def cuda_index(device: Any) -> int | None:
    """TensorFlow numbers GPUs as the driver does only while none is hidden or divided."""
    kind, index = own_device(device) or ("", None)
    if kind != "cuda" or not tf.test.is_built_with_cuda():
        return None
    physical = tf.config.list_physical_devices("GPU")
    as_found = tf.config.get_visible_devices("GPU") == physical
    return (
        index if as_found and len(tf.config.list_logical_devices("GPU")) == len(physical) else None
    )


# In


def holds_numbers(tensor: Any) -> bool:
    """Asking any other for a capsule would abort the process."""
    dtype = tensor.dtype
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool)


def can_export(tensor: Any) -> bool:
    return False  # its __dlpack__ refuses a stream


def to_numpy(tensor: Any) -> Any:
    if not moves_itself(tensor) and tensor.dtype.name in DLPACK_DTYPES:
        bits = tensor
        if tensor.dtype == tf.bfloat16:  # which no buffer can describe
            with tf.device(_HOST):
                bits = tf.bitcast(tensor, tf.uint16)
        return np.asarray(memoryview(bits)).view(tensor.dtype.as_numpy_dtype)
    return np.asarray(tensor.numpy())


def moves_itself(tensor: Any) -> bool:
    """One on the host is copied, since it may lie in a buffer that a generator refills."""
    return "CPU" not in tensor.backing_device


def capture(tensor: Any, borrow: bool) -> Any:
    return tensor


# Out


def prepare(array: Any, device: Any) -> Any:
    return array


def send(
    arrays: Sequence[Any], devices: Sequence[Any], transfers: TransferThread
) -> Callable[[], Sequence[Any]]:
    def transfer() -> list[Any]:
        return list(map(_transfer, arrays, devices))

    if any(device != _HOST for device in devices):
        return transfers.start(transfer)  # a copy to a GPU keeps its caller until it is done
    tensors = transfer()
    return lambda: tensors


def check_consumer() -> None:
    if not tf.executing_eagerly():
        raise Unsupported(
            "was asked for while a tf.function is traced, which would make a constant of it. Loop "
            "in Python, and pass each batch to the function.",
            RuntimeError,
        )


def _transfer(array: Any, device: str) -> Any:
    if isinstance(array, np.ndarray):
        dtype = DLPACK_DTYPES.get(numpy_adapter.dtype_name(array.dtype))
        memory: Any = array.base  # a block only for the array that was laid over all of it
        with tf.device(_HOST):
            if dtype and type(memory) is _native.Memory:
                array = _import(_native.Export(memory, array.shape, dtype))
            else:
                array = tf.constant(array)
        if device == _HOST:
            return array
    with tf.device(device):
        return tf.identity(array)


def _import(export: _native.Export) -> Any:
    offer = _native.Offer(export)
    return tf.experimental.dlpack.from_dlpack(offer.capsule)


def copy_from_slots(exports: Sequence[Any], device: Any) -> tuple[list[Any], Callable[[], object]]:
    """The tensors, and a call that returns once the exports are no longer read.

    TensorFlow imports with no stream, so `__dlpack__` waits on the host. It offers no event, so the
    end of the reading is a synchronisation that began after it let go of every capsule.
    """
    with tf.device(device):
        copies = [tf.raw_ops.DeepCopy(x=_import(export)) for export in exports]

    def fence() -> None:
        while any(export.is_lent() for export in exports):
            tf.test.experimental.sync_devices()
            time.sleep(0.001)
        tf.test.experimental.sync_devices()

    return copies, fence
