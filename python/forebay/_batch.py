"""Puts a batch into a lane, and takes it out again as the framework's own arrays."""

import functools
import math
from collections.abc import Callable
from typing import Any

from . import _native
from ._frameworks import Unsupported, foreign, load, owner_of
from ._keep import KeepOnHost
from ._nest import array_paths, describe, flatten
from ._placement import Placement

# A leaf that travels in the lane: shape, dtype, GPU, channels last?, delivered in its own block?
_Staged = tuple[Any, Any, int | None, bool, bool]

_NO_ARRAYS = load("numpy"), None


@functools.lru_cache(maxsize=256)
def _convert_dtype(dtype: Any, source: Any, target: Any) -> Any:
    return target.dtype_named(source.dtype_name(dtype))


class Packed:
    """One batch, taken apart: what goes in the lane, and all else that it takes to rebuild it."""

    __slots__ = ("bytes", "gpu", "inputs", "operation", "plans", "spec", "target", "unstaged_bytes")

    def __init__(
        self, operation: str, batch: Any, placement: Placement, keep: KeepOnHost, borrow: bool
    ) -> None:
        self.operation = operation
        arrays, self.spec = flatten(operation, batch)
        self.inputs: list[tuple[Any, int, bool]] = []
        self.plans: list[_Staged | Callable[[], Any]] = []
        self.bytes = self.unstaged_bytes = 0
        owners = list(map(owner_of, map(type, arrays)))
        self.target, self.gpu = placement.choose("torch" in owners) if arrays else _NO_ARRAYS
        gpu = self.gpu
        kept = keep.select(self.spec) if keep.paths or gpu is not None else None
        try:
            for index, array in enumerate(arrays):
                place = None if kept and kept[index] else gpu
                if owners[index] == "dlpack":
                    self._add_foreign(array, place, borrow, placement)
                else:
                    self._add(array, owners[index], place, borrow)
        except Unsupported as problem:
            raise TypeError(self._about(len(self.plans), problem)) from None

    def _about(self, index: int, problem: object) -> str:
        return f"{self.operation}: {describe(array_paths(self.spec)[index])} {problem}"

    def _add_foreign(self, array: Any, gpu: int | None, borrow: bool, where: Placement) -> None:
        view = foreign.import_array(array, where.requested, where.named_gpu and gpu is not None)
        if view is None:
            self.plans.append(lambda: array)
        else:
            self._add(view, owner_of(type(view)), gpu, borrow)  # type: ignore[arg-type]

    def _add(self, array: Any, owner: str, gpu: int | None, borrow: bool) -> None:
        source: Any = load(owner)
        target = self.target
        if not source.is_plain(array):
            if source is target or owner == "numpy":
                self.plans.append(source.carry(array, gpu, borrow))
                return
            array = source.to_plain(array)

        dtype = _convert_dtype(array.dtype, source, target)
        size = array.nbytes
        self.bytes += size
        if borrow and gpu is None and (same := target.adopt(array)) is not None:
            self.unstaged_bytes += size
            self.plans.append(lambda: same)
            return
        exposed, swap_unit, channels_last = source.expose(array, source is target)
        self.inputs.append((exposed, swap_unit, gpu is not None))
        in_place = gpu is None and size >= _native.BIG_LEAF_BYTES
        self.plans.append((array.shape, dtype, gpu, channels_last, in_place))

    def put(self, lane: _native.Lane, borrow: bool) -> None:
        """After this, the source may reuse its buffers, unless they are borrowed."""
        try:
            lane.put(self.inputs, borrow)
        except MemoryError as error:
            sizes = [_size(plan) for plan in self.plans]
            index = sizes.index(max(sizes))
            largest = f"{describe(array_paths(self.spec)[index])}, of shape {self._shape(index)}"
            raise MemoryError(f"{error} The largest part of the batch is {largest}.") from None
        self.inputs = []

    def _shape(self, index: int) -> tuple[int, ...]:
        plan: Any = self.plans[index]
        return tuple(plan[0])

    def receive(self, lane: _native.Lane) -> list[Any]:
        """The arrays of the batch at the front of the lane. May be repeated after a failure."""
        target = self.target
        arrays: list[Any] = []
        destinations: list[Any] = []
        for plan in self.plans:
            if callable(plan):
                try:
                    arrays.append(plan())
                except Unsupported as problem:
                    raise RuntimeError(self._about(len(arrays), problem)) from None
                continue
            shape, dtype, gpu, channels_last, in_place = plan
            if in_place:
                memory = lane.share(len(destinations))
                array, destination = target.wrap(memory, shape, dtype, channels_last), None
            else:
                array, destination = target.empty(shape, dtype, gpu, channels_last)
            arrays.append(array)
            destinations.append(destination)
        lane.hand_over(destinations, 0 if self.gpu is None else target.current_stream(self.gpu))
        return arrays


def _size(plan: _Staged | Callable[[], Any]) -> int:
    return math.prod(plan[0]) * plan[1].itemsize if isinstance(plan, tuple) else 0
