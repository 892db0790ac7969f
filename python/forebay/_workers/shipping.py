"""Carries a batch out of a worker process: its arrays in shared blocks, the rest as a pickle.

Any object that pickles may hold arrays, and none of them goes through torch's shared memory.
"""

import contextlib
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _native
from .._batch import Note, Packed, Remark, Route, Signal
from .._frameworks import Unsupported, foreign, load, owner_of
from .._keep import KeepOnHost
from .._nest import Spec, array_paths, describe, flatten, other_leaves, unflatten
from .._placement import Placement, Routing
from . import errors

_Place = tuple[str | None, int | None]  # the framework to arrive as, if not its own; the GPU
_AS_IT_IS: _Place = None, None
_SMALL_NOTE = 2048
_MOST_KNOWN = 1024


class Unpicklable(Exception):  # noqa: N818
    """The cause says why."""

    def __init__(self, path: str | None) -> None:
        self.part = f'leaf "{path}"' if path else "the batch"


class Shipper:
    """The worker's side. Without a routing, each array arrives as it is, on the host."""

    def __init__(self, operation: str, routing: Routing | None, keep: KeepOnHost) -> None:
        self._operation, self._routing, self._keep = operation, routing, keep
        gpu = routing.choose(sys.modules.get("torch") is not None)[1] if routing else None
        self.all_to_gpu = gpu is not None and not keep.paths

    def pack(self, batch: Any, remarks: Sequence[Remark]) -> Packed:
        has_tensors = None
        places: dict[int, _Place] = {}
        if self._routing is not None:
            batch, has_tensors, places = self._place(batch, self._routing)
        skeleton = io.BytesIO()
        pickler = _Pickler(skeleton, places)
        try:
            pickler.dump(batch)
        except Exception as error:
            raise Unpicklable(self._blame(batch)) from error
        note = "batch", has_tensors, pickler.leaves, skeleton.getvalue(), tuple(remarks)
        return pickler.staged, pickler.modes, pickle.dumps(note)

    def _place(self, batch: Any, routing: Routing) -> tuple[Any, bool | None, dict[int, _Place]]:
        arrays, spec = flatten(self._operation, batch)
        has_tensors = any(owner_of(type(array)) == "torch" for array in arrays)
        target, gpu = routing.choose(has_tensors)
        kept = self._keep.select(spec) if self._keep.paths or gpu is not None else None
        places: dict[int, _Place] = {}
        moved = []
        for index, array in enumerate(arrays):
            if routing.tensors_only and owner_of(type(array)) != "torch":
                moved.append(array)
                continue
            place = target, None if kept and kept[index] else gpu
            try:
                array = _convert(array, routing, place)
            except Unsupported as problem:
                path = describe(array_paths(spec)[index])
                raise TypeError(f"{self._operation}: {path} {problem}") from None
            owner = owner_of(type(array))
            if owner != "dlpack" and (
                places.get(id(array), place) != place
                or (place != (owner, None) and load(owner).is_plain(array))
            ):
                array = array[...]  # it may also stand where it is to stay as it is
            places[id(array)] = place
            moved.append(array)
        if any(new is not old for new, old in zip(moved, arrays, strict=True)):
            batch = unflatten(spec, iter(moved))
        return batch, has_tensors if arrays else None, places

    def _blame(self, batch: Any) -> str | None:
        with contextlib.suppress(ValueError):
            arrays, spec = flatten(self._operation, batch)
            leaves = [*other_leaves(spec), *zip(array_paths(spec), arrays, strict=True)]
            return next((path for path, value in leaves if not pickles(value)), None)
        return None


def pickles(value: Any) -> bool:
    try:
        _Pickler(io.BytesIO(), {}).dump(value)
    except Exception:
        return False
    return True


END_NOTE = pickle.dumps(("end",))


def error_note(kind: type[BaseException], message: str, cause: BaseException | None) -> bytes:
    return pickle.dumps(("error", errors.ship(kind, message, cause)))


def _convert(array: Any, routing: Routing, place: _Place) -> Any:
    if owner_of(type(array)) == "dlpack":
        needs_gpu = routing.named_gpu and place[1] is not None
        view = foreign.import_array(array, routing.requested, needs_gpu)
        array = array if view is None else view
    if owner_of(type(array)) != "torch":
        return array
    torch: Any = load("torch")
    if place[0] == "numpy" and not torch.is_plain(array):
        return torch.to_plain(array)
    return array.detach() if array.requires_grad else array


class _Pickler(pickle.Pickler):
    """Leaves a gap for each plain array, as if for a buffer that travels out of band."""

    def __init__(self, file: io.BytesIO, places: dict[int, _Place]) -> None:
        gaps: list[pickle.PickleBuffer] = []
        super().__init__(
            file, 5, buffer_callback=lambda buffer: not (gaps and gaps[-1] is buffer and gaps.pop())
        )
        self._gaps, self._places = gaps, places
        self.staged: list[Any] = []
        self.modes: list[tuple[int, bool]] = []
        self.leaves: list[tuple[str, tuple[int, ...], str, int | None, bool]] = []

    def reducer_override(self, value: Any) -> Any:
        owner = owner_of(type(value))
        if owner == "dlpack":
            return NotImplemented
        source: Any = load(owner)
        target, gpu = self._places.get(id(value), _AS_IT_IS)
        if not source.is_plain(value) or (target is None and _means_more(value)):
            return NotImplemented if owner == "numpy" else source.reduce(value, gpu)
        target = target or owner
        exposed, swap_unit, channels_last = source.expose(value, target == owner)
        self.staged.append(exposed)
        self.modes.append((swap_unit, gpu is not None))
        dtype = source.dtype_name(value.dtype)
        self.leaves.append((target, tuple(value.shape), dtype, gpu, channels_last))
        self._gaps.append(pickle.PickleBuffer(bytearray()))
        return _itself, (self._gaps[-1],)


def _means_more(array: Any) -> bool:
    return type(array) is np.matrix or getattr(array, "requires_grad", False)


def _itself(array: Any) -> Any:
    return array


class Dock:
    """The parent's side: reads the note at the front of a lane. Most are like earlier ones."""

    def __init__(self, operation: str, placement: Placement) -> None:
        self._operation, self._placement = operation, placement
        self._known: dict[bytes, Note] = {}

    def read(self, lane: _native.Lane) -> Note | Signal:
        """Raises TypeError for a batch that cannot be delivered."""
        data = lane.note()
        if len(data) <= _SMALL_NOTE and (note := self._known.get(data)):
            return note
        kind, *parts = pickle.loads(data) if data else ("lost",)
        if kind != "batch":
            return Signal(kind, errors.land(parts[0]) if kind == "error" else None)
        has_tensors, leaves, skeleton, remarks = parts
        if has_tensors is not None:
            self._placement.choose(has_tensors)
        note = Note(self._route(leaves, skeleton), None, remarks, skeleton)
        if len(data) <= _SMALL_NOTE:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[data] = note
        return note

    def _route(self, leaves: list[Any], skeleton: bytes) -> Route:
        route = Route(self._operation, None, None)
        route.bytes = len(skeleton)  # what is not arrays takes memory too
        for name, shape, dtype, gpu, channels_last in leaves:
            target = load(name)
            try:
                route.expect(target, shape, target.dtype_named(dtype), gpu, channels_last)
            except Unsupported as problem:
                path = self._path_of(len(route.plans), len(leaves), skeleton)
                raise TypeError(f"{self._operation}: {describe(path)} {problem}") from None
            if gpu is not None:
                route.target, route.gpu = target, gpu
        return route

    def _path_of(self, index: int, count: int, skeleton: bytes) -> str:
        stand_ins = [np.empty(0) for _ in range(count)]
        spec: Spec
        with contextlib.suppress(Exception):
            arrays, spec = flatten(self._operation, pickle.loads(skeleton, buffers=stand_ins))
            return array_paths(spec)[list(map(id, arrays)).index(id(stand_ins[index]))]
        return ""
