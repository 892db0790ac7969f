"""JAX. Its arrays are made by `device_put`, which holds a host batch until it has been read."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _native
from . import Unavailable, Unsupported, numpy_adapter
from .transfer_thread import TransferThread

NAME = "jax"

_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
_MAX_COMPILED = 8
_compiled: set[Any] = set()


class OutOfRange(OverflowError, ValueError):  # noqa: N818
    """Callers may expect either type."""


@functools.cache
def dtype_named(name: str) -> Any:
    if not hasattr(jnp, "bool_" if name == "bool" else name):
        raise Unsupported(f"has dtype {name}, which JAX lacks. Convert it in the source.")
    return numpy_adapter.dtype_named(name)


# Devices


def own_device(device: Any) -> tuple[str, int | None] | None:
    """The kind and the index of one of JAX's own device objects."""
    if not isinstance(device, jax.Device):
        return None
    kind = "cuda" if device.platform == "gpu" else device.platform
    return kind, device.local_hardware_id


def is_sharding(device: Any) -> bool:
    return isinstance(device, jax.sharding.Sharding)


def find_device(kind: str, index: int | None) -> Any:
    """None is JAX's default. Arrays there are not committed, so follow those they are used with."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if kind == "auto" and not isinstance(chosen, str):
        return chosen
    backend = chosen if kind == "auto" else "gpu" if kind == "cuda" else kind
    try:
        devices = jax.local_devices(backend=backend)
    except RuntimeError as error:
        raise Unavailable(f"JAX has no {kind} device ({error}). Install its plug-in") from None
    if index is None:
        if chosen is None and kind == "cpu" and jax.default_backend() == "cpu":
            return None
        return chosen if chosen in devices else devices[0]
    for device in devices:
        if device.local_hardware_id == index:
            return device
    raise Unavailable(f"JAX has no {kind}:{index}; it has {devices}. Name one of those")


def device_name(device: Any) -> Any:
    found = own_device(device or jax.local_devices()[0])
    return device if found is None else "cpu" if found == ("cpu", 0) else "{}:{}".format(*found)


def cuda_index(device: Any) -> int | None:
    device = device or jax.local_devices()[0]
    is_cuda = isinstance(device, jax.Device) and "cuda" in device.client.platform_version.lower()
    return device.local_hardware_id if is_cuda else None


# In


def is_pytree(kind: type) -> bool:
    if hasattr(jax.tree_util, "is_tree_node"):
        return jax.tree_util.is_tree_node(kind)
    return kind in sys.modules["jax._src.tree_util"]._registry


def open_pytree(node: Any) -> tuple[Any, list[Any], list[Any]]:
    """One level of it: its structure, and each child's key and value."""
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda each: each is not node)
    return structure, [_plain_key(path[0]) for path, _ in pairs], [child for _, child in pairs]


def _plain_key(key: Any) -> Any:
    return next((getattr(key, name) for name in ("name", "key", "idx") if hasattr(key, name)), key)


def holds_numbers(array: Any) -> bool:
    return not jnp.issubdtype(array.dtype, jax.dtypes.extended)


def _on_host(array: Any) -> bool:
    return bool(array.is_fully_addressable) and all(d.platform == "cpu" for d in array.devices())


def can_export(array: Any) -> bool:
    return len(array.devices()) == 1 and not _on_host(array)


def to_numpy(array: Any) -> Any:
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise Unsupported('is spread over several processes. Deliver it to "jax".')
    with unguarded():
        return np.asarray(array)


def unguarded() -> Any:
    """A transfer guard is for copies that nobody asked for, and would take these for such."""
    return jax.transfer_guard_device_to_host("allow")


def moves_itself(array: Any) -> bool:
    """Whether it is more than numbers on the host, which the lane copies faster."""
    return bool(array.committed or array.weak_type) or not _on_host(array)


@jax.ensure_compile_time_eval()
def capture(array: Any, borrow: bool) -> Any:
    """The source may donate it or, on the CPU, refill the NumPy buffer that it lies in."""
    if borrow:
        return array
    place = array.sharding if array.committed else None
    copy = jax.device_put(array, place, may_alias=False)  # jnp.copy would compile for each shape
    return jax.block_until_ready(copy) if _on_host(array) else copy


# Out


def narrows(dtype_name: str) -> bool:
    return dtype_name in _NARROWER and not jax.config.jax_enable_x64  # type: ignore[attr-defined]


def narrow(array: Any, convert: bool = True) -> Any:
    """JAX itself would keep the low 32 bits of an integer, and say nothing."""
    dtype = np.dtype(_NARROWER[array.dtype.name])
    array, result = np.asarray(array, array.dtype.newbyteorder("="), order="C"), None
    if convert:
        big = array.nbytes >= 2 * _native.BIG_LEAF_BYTES
        memory: Any = _native.pooled_memory(NAME, array.nbytes // 2) if big else None
        result = np.ndarray(array.shape, dtype, memory)
    position = _native.narrow(array, dtype.kind, result)
    if position is not None:
        raise Unsupported(
            f"holds {array.flat[position]}, which does not fit the {dtype} that JAX makes of "
            f'{array.dtype}. Call jax.config.update("jax_enable_x64", True), or keep it on the '
            "host with keep_on_host.",
            OutOfRange,
        )
    return result


def prepare(array: Any, device: Any) -> Any:
    is_own = isinstance(array, jax.Array)
    if is_own and is_sharding(device) and array.is_fully_addressable and jax.process_count() > 1:
        array, is_own = to_numpy(array), False  # this process's part
    if not is_own and narrows(numpy_adapter.dtype_name(array.dtype)):
        array = narrow(array)
    if not is_sharding(device) or (is_own and not array.is_fully_addressable):
        return array
    if array.ndim == 0 and isinstance(device, jax.sharding.NamedSharding):
        return array
    if problem := _misfit(device, array.shape):
        raise Unsupported(
            f"has shape {array.shape}, which does not divide by its sharding: {problem} Use a "
            "batch size that does, with drop_last=True, or give the leaf a sharding of its own.",
            ValueError,
        )
    return array


@functools.lru_cache(maxsize=256)
def _misfit(sharding: Any, shape: tuple[int, ...]) -> str | None:
    """`shape` is of this process's part."""
    probe = (len(sharding.device_set),) * len(shape)  # every sharding divides this
    try:
        places = sharding.addressable_devices_indices_map(probe).values()
    except (AssertionError, ValueError):
        return f"{sharding} has more axes."
    for axis, extent in enumerate(shape):
        if extent % (pieces := len({place[axis].start for place in places})):
            return f"axis {axis} is cut into {pieces} in this process."
    return None


def _for_rank(device: Any, array: Any) -> Any:
    """A number has no axis to share out, so every device gets it."""
    if array.ndim == 0 and isinstance(device, jax.sharding.NamedSharding):
        return jax.sharding.NamedSharding(device.mesh, jax.sharding.PartitionSpec())
    return device


@jax.ensure_compile_time_eval()  # or, inside a trace, the batch sent ahead would be a tracer
def send(
    arrays: Sequence[Any], devices: Sequence[Any], transfers: TransferThread
) -> Callable[[], Sequence[Any]]:
    places = list(map(_for_rank, devices, arrays))
    if any(is_sharding(place) and not place.is_fully_addressable for place in places):
        sent = list(map(_assemble, arrays, places))
    else:
        sent = jax.device_put(list(arrays), places)
    return lambda: jax.block_until_ready(sent) if transfers.settles else sent


def _assemble(array: Any, place: Any) -> Any:
    if is_sharding(place) and not isinstance(array, jax.Array):
        return jax.make_array_from_process_local_data(place, array)
    return jax.device_put(array, place)


@jax.ensure_compile_time_eval()
def copy_from_slots(exports: Sequence[Any], device: Any) -> tuple[list[Any], Callable[[], object]]:
    """The arrays, and a call that returns once the exports are no longer read.

    The user's arrays cannot be awaited, since they may be donated: something private is.
    """
    views = [jax.dlpack.from_dlpack(export) for export in exports]
    signature = tuple((view.shape, view.dtype) for view in views)
    if signature in _compiled or len(_compiled) < _MAX_COMPILED:
        _compiled.add(signature)
        copies, token = _copy_with_token(views)
    else:  # ragged batches: a second copy costs less than compiling for each shape
        token = jax.device_put(views, may_alias=False)
        copies = jax.device_put(token, may_alias=False)
    return copies, lambda: jax.block_until_ready(token)


@jax.jit
def _copy_with_token(views: list[Any]) -> Any:
    """All outputs of one execution complete together."""
    return [jnp.copy(view) for view in views], [view.ravel()[:1] != 0 for view in views]
