"""TensorFlow, in eager mode. A big host leaf becomes a tensor in place, through DLPack."""

import functools
import importlib
import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import tensorflow as tf

from .. import _native
from .base import (
    ApplySettings,
    Array,
    DType,
    Framework,
    Pending,
    Snapshot,
    Unavailable,
    Unsupported,
)
from .numpy_adapter import NUMPY
from .slots_adapter import DLPACK_DTYPES
from .transfer_thread import TransferThread

_HOST = "/device:CPU:0"
# The device has no room; or it has no copy for the dtype, and soft placement is off.
_NO_COPY = tf.errors.ResourceExhaustedError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError


class TensorFlow(Framework):
    NAME = "tensorflow"

    @staticmethod
    @functools.cache
    def dtype_named(name: str) -> DType:
        dtype = NUMPY.dtype_named(name)
        try:
            if tf.as_dtype(dtype).name == name:  # it takes some dtypes for others of their size
                return dtype
        except TypeError:
            pass
        raise Unsupported(f"has dtype {name}, which TensorFlow lacks. Convert it in the source.")

    # Devices

    def own_device(self, device: object) -> tuple[str, int | None] | None:
        if isinstance(device, tf.DeviceSpec):
            device = device.to_string()
        elif isinstance(device, (tf.config.LogicalDevice, tf.config.PhysicalDevice)):
            device = device.name
        if not (isinstance(device, str) and (device.startswith("/") or device[:3].isupper())):
            return None
        try:
            spec = tf.DeviceSpec.from_string(device.replace("physical_", ""))
        except ValueError:
            return None
        kind = (spec.device_type or "").lower()
        return ("cuda" if kind == "gpu" else kind, spec.device_index) if kind else None

    def find_device(self, kind: str, index: int | None) -> str:
        if kind == "auto":  # where an operation runs now
            found = self.own_device(tf.add(0.0, 0.0).device) if tf.executing_eagerly() else None
            kind, index = found or ("cpu", 0)
        device_type = "GPU" if kind == "cuda" else kind.upper()
        name = f"/device:{device_type}:{index or 0}"
        if name == _HOST:
            return name
        known: list[str] = [device.name for device in tf.config.list_logical_devices()]
        for each in known:
            if each.endswith(name):
                return each
        raise Unavailable(f"TensorFlow has no {name}; it has {known}. Name one of those")

    def device_name(self, device: str) -> str:
        return "cpu" if device == _HOST else "{}:{}".format(*self.own_device(device) or ())

    def cuda_index(self, device: str) -> int | None:
        """TensorFlow numbers GPUs as the driver does only while none is hidden or divided."""
        kind, index = self.own_device(device) or ("", None)
        if kind != "cuda" or not tf.test.is_built_with_cuda():
            return None
        physical = tf.config.list_physical_devices("GPU")
        as_found = tf.config.get_visible_devices("GPU") == physical
        return (
            index
            if as_found and len(tf.config.list_logical_devices("GPU")) == len(physical)
            else None
        )

    # In

    def holds_numbers(self, array: Array) -> bool:
        """Asking any other for a capsule would abort the process."""
        dtype = array.dtype
        return bool(dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool)

    def can_export(self, array: Array) -> bool:
        return False  # its __dlpack__ refuses a stream

    def to_numpy(self, array: Array) -> Array:
        if not self.moves_itself(array) and array.dtype.name in DLPACK_DTYPES:
            bits = array
            if array.dtype == tf.bfloat16:  # which no buffer can describe
                with tf.device(_HOST):
                    bits = tf.bitcast(array, tf.uint16)
            return np.asarray(memoryview(bits)).view(array.dtype.as_numpy_dtype)
        return np.asarray(array.numpy())

    def moves_itself(self, array: Array) -> bool:
        """One on the host is copied, since it may lie in a buffer that a generator refills."""
        return "CPU" not in array.backing_device

    def capture(self, array: Array, borrow: bool = False) -> Array:
        return array

    # Out

    def check_consumer(self) -> None:
        if not tf.executing_eagerly():
            raise Unsupported(
                "was asked for while a tf.function is traced, which would make a constant of it. "
                "Loop in Python, and pass each batch to the function.",
                RuntimeError,
            )

    def send(
        self, arrays: Sequence[Array], devices: Sequence[str], transfers: TransferThread
    ) -> Callable[[], Sequence[Array]]:
        def transfer() -> list[Array]:
            return list(map(_transfer, arrays, devices))

        if any(device != _HOST for device in devices):
            return transfers.start(transfer)  # a copy to a GPU keeps its caller until it is done
        tensors = transfer()
        return lambda: tensors

    def copy_from_slots(
        self, exports: Sequence[_native.Export], device: str
    ) -> tuple[list[Array], Callable[[], object]]:
        """TensorFlow imports with no stream, so `__dlpack__` waits on the host.

        It offers no event, so the end of the reading is a synchronisation that began after it let
        go of every capsule.
        """
        with tf.device(device):
            copies = [tf.raw_ops.DeepCopy(x=_import(export)) for export in exports]

        def fence() -> None:
            while any(export.is_lent() for export in exports):
                tf.test.experimental.sync_devices()
                time.sleep(0.001)
            tf.test.experimental.sync_devices()

        return copies, fence

    def read_back(self, array: Array, snapshot: Snapshot) -> Pending:
        _require_values(array)
        if isinstance(array, tf.Variable):
            array = array.read_value()  # which shares the variable's memory
            try:
                with tf.device(array.device):
                    array = tf.raw_ops.DeepCopy(x=array)
            except _NO_COPY:
                return _at_once(array)
        elif "CPU" in array.backing_device:
            return _at_once(array)
        return snapshot.fetch(array.device, lambda: _to_numpy(array))  # a tensor never changes

    # Thread-local and global state

    def thread_settings(self) -> ApplySettings:
        eager = _eager_context()
        device = eager.device_name if eager else ""
        is_distributed = eager and tf.distribute.in_cross_replica_context()
        strategy = tf.distribute.get_strategy() if is_distributed else None

        def apply(stack: ExitStack) -> None:
            if strategy:
                stack.enter_context(strategy.scope())
            if device:
                stack.enter_context(tf.device(device))

        return apply

    def seed_generator(self) -> random.Random | None:
        """Once it has a global seed, TensorFlow seeds each eager operation from this."""
        eager = _eager_context()
        return None if eager is None or eager._seed is None else eager._rng


TENSORFLOW = TensorFlow()


def _eager_context() -> Any:
    """Private. None until TensorFlow has started; its public functions would start it."""
    return importlib.import_module("tensorflow.python.eager.context").context_safe()


def _transfer(array: Array, device: str) -> Array:
    if isinstance(array, np.ndarray):
        dtype = DLPACK_DTYPES.get(NUMPY.dtype_name(array.dtype))
        memory: object = array.base  # a block only for the array that was laid over all of it
        with tf.device(_HOST):
            if dtype and type(memory) is _native.Memory:
                array = _import(_native.Export(memory, array.shape, dtype))
            else:
                array = tf.constant(array)
        if device == _HOST:
            return array
    with tf.device(device):
        return tf.identity(array)


def _import(export: _native.Export) -> Array:
    offer = _native.Offer(export)
    return tf.experimental.dlpack.from_dlpack(offer.capsule)


def _require_values(array: Array) -> None:
    if not isinstance(array, (tf.Tensor, tf.Variable)):
        raise Unsupported(
            f"is a {type(array).__name__}, which is not dense. Read back a dense form of it, or "
            "its indices and values."
        )
    is_traced = isinstance(array, tf.Variable) and not tf.executing_eagerly()
    if is_traced or tf.is_symbolic_tensor(array):
        raise Unsupported(
            "is part of a TensorFlow graph, so has no values yet. Return it from the tf.function, "
            "and read it back there."
        )
    if array.dtype in (tf.resource, tf.variant):
        raise Unsupported(f"has dtype {array.dtype.name}, which NumPy lacks.")


def _at_once(array: Array) -> Pending:
    held = _to_numpy(array)
    return lambda: held


def _to_numpy(array: Array) -> Array:
    """numpy() gives a copy, but of a scalar no array."""
    return np.asarray(array.numpy(), object if array.dtype == tf.string else None)
