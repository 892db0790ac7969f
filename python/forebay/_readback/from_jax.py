"""JAX's arrays. JAX itself transfers them, unless the slot hand-over is switched on."""

from typing import Any

import jax
import numpy as np

from .. import _native
from .._frameworks import Unsupported, jax_adapter
from .._frameworks.slots_adapter import DLPACK_DTYPES, uses_slots
from . import from_dlpack, from_numpy
from .snapshot import Arrival, Snapshot


def take(array: Any, snapshot: Snapshot) -> Arrival:
    _require_values(array)
    # It may be called while a function is traced.
    with jax.ensure_compile_time_eval(), jax_adapter.unguarded():
        return _take(array, snapshot)


def _take(array: Any, snapshot: Snapshot) -> Arrival:
    if not jax_adapter.holds_numbers(array):
        array = jax.random.key_data(array)
    if array.is_fully_replicated:
        array = array.addressable_data(0)
    elif not array.is_fully_addressable:
        raise Unsupported(
            "is sharded over several processes. Read back the data of its addressable_shards, or "
            "replicate it first."
        )
    try:
        # A copy, since the array may be donated next. Unlike jnp.copy, this compiles nothing.
        held = jax.device_put(array, may_alias=False)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return from_numpy.take(np.asarray(array), snapshot)
    gpu = _gpu_to_download_from(held) if held.nbytes >= _native.BIG_LEAF_BYTES else None
    if gpu is not None and (arrival := from_dlpack.download(held, held.dtype, gpu, snapshot)):
        return arrival
    held.copy_to_host_async()
    # What JAX gives is read-only, and on the CPU it is the device's own buffer.
    return snapshot.fetch(
        frozenset(held.devices()), lambda: from_numpy.copy(jax_adapter.to_numpy(held))
    )


def _gpu_to_download_from(array: Any) -> int | None:
    if uses_slots() and jax_adapter.can_export(array) and array.dtype.name in DLPACK_DTYPES:
        return jax_adapter.cuda_index(*array.devices())
    return None


def _require_values(array: Any) -> None:
    if isinstance(array, jax.core.Tracer):
        raise Unsupported(
            "is being traced by JAX, so has no values yet. Return it from the transformed "
            "function, and read it back there."
        )
    if not isinstance(array, jax.Array):
        raise Unsupported("is sparse. Read back its todense(), or its indices and data.")
    if array.is_deleted():
        raise Unsupported("was donated or deleted. Read it back before the call that donates it.")
