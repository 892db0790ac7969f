"""Puts a batch into a lane, and takes it out again as the framework's own arrays."""

import copy
import functools
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native
from ._frameworks import Unsupported, foreign, load, owner_of
from ._keep import KeepOnHost
from ._nest import Spec, array_paths, describe, flatten, unflatten
from ._placement import Placement

# A leaf in the lane: shape, dtype, GPU, channels last?, delivered in its own block?, adapter
_Staged = tuple[Any, Any, int | None, bool, bool, Any]


Remark = tuple[str, str]  # "warning" or "skip", and the text, for the consumer to pass on
Packed = tuple[Any, list[tuple[int, bool]], Any]  # what to put, its modes, and the batch's note


class Route:
    """How each array of a batch travels, and what it arrives as."""

    __slots__ = ("bytes", "gpu", "modes", "operation", "plans", "target", "unstaged_bytes")

    def __init__(self, operation: str, target: Any, gpu: int | None) -> None:
        self.operation, self.target, self.gpu = operation, target, gpu
        self.plans: list[_Staged | Callable[[], Any]] = []
        self.modes: list[tuple[int, bool]] = []  # for the lane: swap unit, to the device?
        self.bytes = self.unstaged_bytes = 0

    def add(self, array: Any, gpu: int | None, borrow: bool, staged: list[Any]) -> None:
        """Appends to `staged` what the lane is to copy, if anything."""
        source: Any = load(owner_of(type(array)))
        target = self.target
        if not source.is_plain(array):
            if source is target or source.NAME == "numpy":
                self.plans.append(source.carry(array, gpu, borrow))
                return
            array = source.to_plain(array)

        dtype = target.dtype_named(source.dtype_name(array.dtype))
        if borrow and gpu is None and (same := target.adopt(array)) is not None:
            self.bytes += array.nbytes
            self.unstaged_bytes += array.nbytes
            self.plans.append(lambda: same)
            return
        exposed, swap_unit, channels_last = source.expose(array, source is target)
        staged.append(exposed)
        self.modes.append((swap_unit, gpu is not None))
        self.expect(target, array.shape, dtype, gpu, channels_last)

    def expect(
        self, target: Any, shape: Any, dtype: Any, gpu: int | None, channels_last: bool
    ) -> None:
        """Adds a leaf that the lane will bring."""
        size = math.prod(shape) * dtype.itemsize
        self.bytes += size
        in_place = gpu is None and size >= _native.BIG_LEAF_BYTES
        self.plans.append((shape, dtype, gpu, channels_last, in_place, target))

    def receive(self, lane: _native.Lane, spec: Spec) -> list[Any]:
        """The arrays of the batch at the front of the lane. May be repeated after a failure."""
        arrays: list[Any] = []
        destinations: list[Any] = []
        for plan in self.plans:
            if callable(plan):
                try:
                    arrays.append(plan())
                except Unsupported as problem:
                    raise RuntimeError(self.about(spec, len(arrays), problem)) from None
                continue
            shape, dtype, gpu, channels_last, in_place, target = plan
            if in_place:
                memory = lane.share(len(destinations))
                array, destination = target.wrap(memory, shape, dtype, channels_last), None
            else:
                array, destination = target.empty(shape, dtype, gpu, channels_last)
            arrays.append(array)
            destinations.append(destination)
        stream = 0 if self.gpu is None else self.target.current_stream(self.gpu)
        lane.hand_over(destinations, stream)
        return arrays

    def about(self, spec: Spec, index: int, problem: object) -> str:
        return f"{self.operation}: {describe(array_paths(spec)[index])} {problem}"

    def blame(self, spec: Spec, error: MemoryError) -> MemoryError:
        _, path, shape = max(
            (math.prod(plan[0]) * plan[1].itemsize, path, tuple(plan[0]))
            for plan, path in zip(self.plans, array_paths(spec), strict=True)
            if not callable(plan)
        )
        return MemoryError(f"{error} The largest part is {describe(path)}, of shape {shape}.")


@dataclass(slots=True)
class Note:
    """All of a loader's batch that is not in the lane. From a worker process, it is a pickle."""

    route: Route
    spec: Spec
    remarks: Sequence[Remark] = ()
    skeleton: bytes | None = None

    def fill(self, arrays: list[Any]) -> Any:
        if self.skeleton is None:
            return unflatten(self.spec, iter(arrays))
        return pickle.loads(self.skeleton, buffers=arrays)


@dataclass(slots=True)
class Signal:
    """In place of a batch: an "error", the "end" of a worker's data, or a "lost" worker."""

    kind: str
    error: BaseException | None = None

    def take(self) -> BaseException:
        """Gives the error up, or its traceback would keep it alive through the raising frame."""
        error, self.error = self.error, None
        assert error is not None
        return error


class Packer:
    """Takes one pipeline's batches apart, for one producer at a time."""

    def __init__(
        self, operation: str, placement: Placement, keep: KeepOnHost, borrow: bool
    ) -> None:
        self.borrow = borrow
        self._operation, self._placement, self._keep = operation, placement, keep
        self._latest: tuple[list[Any], list[bool] | None, Route] | None = None

    def pack(self, batch: Any) -> tuple[Route, Spec, list[Any]]:
        """Returns the batch's route and shape, and the arrays for the lane to copy."""
        arrays, spec = flatten(self._operation, batch)
        # Working out a route is most of the cost of a small batch, and the next is usually alike.
        signature = [(a.dtype, a.shape) if type(a) is np.ndarray else None for a in arrays]
        if self._latest is not None and self._latest[0] == signature:
            _, kept, route = self._latest
            if kept is None or kept == self._keep.select(spec):
                return route, spec, arrays

        owners = list(map(owner_of, map(type, arrays)))
        target, gpu = self._placement.choose("torch" in owners) if arrays else (load("numpy"), None)
        kept = self._keep.select(spec) if self._keep.paths or gpu is not None else None
        route = Route(self._operation, target, gpu)
        staged: list[Any] = []
        try:
            for index, array in enumerate(arrays):
                place = None if kept and kept[index] else gpu
                if self._placement.tensors_only and owners[index] != "torch":
                    route.plans.append(functools.partial(_itself, copy.copy(array)))
                elif owners[index] == "dlpack":
                    self._add_foreign(route, array, place, staged)
                else:
                    route.add(array, place, self.borrow, staged)
        except Unsupported as problem:
            raise TypeError(route.about(spec, len(route.plans), problem)) from None
        reusable = None not in signature and len(staged) == len(arrays) and not self.borrow
        self._latest = (signature, kept, route) if reusable else None
        return route, spec, staged

    def _add_foreign(self, route: Route, array: Any, gpu: int | None, staged: list[Any]) -> None:
        needs_gpu = self._placement.named_gpu and gpu is not None
        view = foreign.import_array(array, self._placement.requested, needs_gpu)
        if view is None:
            route.plans.append(lambda: array)
        else:
            route.add(view, gpu, self.borrow, staged)


def _itself(array: Any) -> Any:
    return array


class LocalPacking:
    """Packs a loader's batches for a lane in the same process."""

    def __init__(self, operation: str, placement: Placement, keep: KeepOnHost) -> None:
        self._packer = Packer(operation, placement, keep, False)
        self.all_to_gpu = placement.device != "cpu" and not keep.paths

    def pack(self, batch: Any, remarks: Sequence[Remark]) -> Packed:
        route, spec, staged = self._packer.pack(batch)
        return staged, route.modes, Note(route, spec, tuple(remarks))
