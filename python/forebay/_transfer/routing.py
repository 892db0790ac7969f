"""The rules that give each leaf its framework and its way, in a form that workers can apply."""

from collections.abc import Collection
from typing import NamedTuple

from .._frameworks import SUPPORTED
from .._frameworks.slots_adapter import DLPACK_DTYPES

# What goes through a slot. JAX's wider types may need narrowing on the host. TensorFlow has a
# device copy only for these, and keeps int32 on the host.
_THROUGH_SLOTS = {
    "jax": DLPACK_DTYPES.keys() - {"int64", "uint64", "float64", "complex128"},
    "tensorflow": {"float16", "bfloat16", "float32", "float64", "int8", "uint8", "int64"},
}


def base_of(requested: str | None, kinds: Collection[str]) -> str | None:
    """What a batch's NumPy leaves become, unless the device must decide."""
    return requested or next((name for name in SUPPORTED[1:] if name in kinds), None)


def target_of(requested: str | None, kind: str, base: str) -> str:
    return requested or (base if kind in ("numpy", "dlpack") else kind)


def can_upload(framework: str, dtype_name: str) -> bool:
    return framework not in _THROUGH_SLOTS or dtype_name in _THROUGH_SLOTS[framework]


class Routing(NamedTuple):
    """What a `Placement` will say, for a worker process, which must not ask the driver."""

    requested: str | None
    fallback: str | None  # for a batch of NumPy arrays alone; None if that is an error
    uploading: frozenset[str]  # the frameworks whose leaves the lane takes to its GPUs
    torch_device: str | None  # where tensors go, if not to the host
    by_path: bool  # whether a leaf's sharding depends on its path
    tensors_only: bool

    def base(self, kinds: Collection[str]) -> str:
        return base_of(self.requested, kinds) or self.fallback or "numpy"

    def uploads(self, framework: str, dtype_name: str) -> bool:
        return framework in self.uploading and can_upload(framework, dtype_name)
