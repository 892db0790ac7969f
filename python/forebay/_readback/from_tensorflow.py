"""TensorFlow's tensors and variables, which TensorFlow itself transfers."""

from typing import Any

import numpy as np
import tensorflow as tf

from .._frameworks import Unsupported
from .snapshot import Arrival, Snapshot

# The device has no room; or it has no copy for the dtype, and soft placement is off.
_NO_COPY = tf.errors.ResourceExhaustedError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError


def take(tensor: Any, snapshot: Snapshot) -> Arrival:
    _require_values(tensor)
    if isinstance(tensor, tf.Variable):
        tensor = tensor.read_value()  # which shares the variable's memory
        try:
            with tf.device(tensor.device):
                tensor = tf.raw_ops.DeepCopy(x=tensor)
        except _NO_COPY:
            return _at_once(tensor)
    elif "CPU" in tensor.backing_device:
        return _at_once(tensor)
    return snapshot.fetch(tensor.device, lambda: _to_numpy(tensor))  # a tensor never changes


def _require_values(tensor: Any) -> None:
    if not isinstance(tensor, (tf.Tensor, tf.Variable)):
        raise Unsupported(
            f"is a {type(tensor).__name__}, which is not dense. Read back a dense form of it, or "
            "its indices and values."
        )
    is_traced = isinstance(tensor, tf.Variable) and not tf.executing_eagerly()
    if is_traced or tf.is_symbolic_tensor(tensor):
        raise Unsupported(
            "is part of a TensorFlow graph, so has no values yet. Return it from the tf.function, "
            "and read it back there."
        )
    if tensor.dtype in (tf.resource, tf.variant):
        raise Unsupported(f"has dtype {tensor.dtype.name}, which NumPy lacks.")


def _at_once(tensor: Any) -> Arrival:
    held = _to_numpy(tensor)
    return lambda: held


def _to_numpy(tensor: Any) -> Any:
    """numpy() gives a copy, but of a scalar no array."""
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
