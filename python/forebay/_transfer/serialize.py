"""Carries a batch out of a worker process: its arrays in shared blocks, the rest as a pickle.

Any object that pickles may hold arrays, and none of them goes through torch's shared memory.
"""

import contextlib
import functools
import io
import pickle
import sys
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from .. import _native
from .._base import errors
from .._frameworks import Unsupported, foreign, kind_of, load, owner_of
from .._frameworks.deferred_rows import DeferredRows
from .._tree import tensordicts
from .._tree.keep_on_host import KeepOnHost
from .._tree.walker import (
    TreeSpec,
    array_paths,
    containers_in,
    describe,
    flatten,
    other_leaves,
    unflatten,
)
from .batch import END_OF_STREAM, BatchError, BatchSpec, BatchWarning, EndOfStream, Packed
from .movable import CANNOT_SPLIT, Movable, is_movable
from .placement import Placement
from .plan import Mode, Refused, TransferPlan
from .routing import Routing, target_of

# The framework to arrive as, if not its own; whether it stays on the host; its path, if needed
_Place = tuple[str | None, bool, str]
_AS_IT_IS: _Place = None, True, ""
# Its place, then its shape, its dtype, whether it was sent to the GPU, and if channels come last
_Leaf = tuple[str, bool, str, tuple[int, ...], str, bool, bool]
_LARGEST_KNOWN = 32 << 10  # a longer note is mostly the batch's own data, and will not come again
_KNOWN_BYTES = 256 << 10


class Unpicklable(Exception):  # noqa: N818
    """The cause says why."""

    def __init__(self, path: str | None) -> None:
        self.part = f'leaf "{path}"' if path else "the batch"


class Serializer:
    """The worker's side. Without a routing, each array arrives as it is, on the host."""

    def __init__(self, operation: str, routing: Routing | None, keep: KeepOnHost) -> None:
        self._operation, self._routing, self.keep = operation, routing, keep
        likely = routing and routing.base(["torch"] if sys.modules.get("torch") else [])
        self.all_to_gpu = bool(routing and likely in routing.uploading and not keep.paths)

    def pack(self, batch: Any, warnings: Sequence[BatchWarning]) -> Packed:
        kinds: tuple[str, ...] = ()
        places: dict[int, _Place] = {}
        if self._routing is not None:
            batch, kinds, places = self._place(batch, self._routing)
        skeleton = io.BytesIO()
        pickler = _Pickler(skeleton, places, self._routing)
        try:
            pickler.dump(batch)
        except Exception as error:
            raise Unpicklable(self._blame(batch)) from error
        spec = "batch", kinds, pickler.leaves, skeleton.getvalue(), tuple(warnings), pickler.moves
        return pickler.staged, pickler.modes, pickle.dumps(spec)

    def _place(
        self, batch: Any, routing: Routing
    ) -> tuple[Any, tuple[str, ...], dict[int, _Place]]:
        device = routing.torch_device
        replace = functools.partial(_mark_movable, device) if device else None
        arrays, tree = flatten(self._operation, batch, replace)
        kinds = ["torch" if type(each) is Movable else kind_of(type(each)) for each in arrays]
        base = routing.base(kinds)
        leaves_host = base not in ("numpy", "torch") or routing.torch_device is not None
        kept = self.keep.select(tree) if self.keep.paths or leaves_host else None
        paths = array_paths(tree) if routing.by_path else None
        places: dict[int, _Place] = {}
        moved = []
        for index, array in enumerate(arrays):
            if type(array) is Movable:
                moved.append(array.value if kept and kept[index] else array)
                continue
            if routing.tensors_only and kinds[index] != "torch":
                moved.append(array)
                continue
            target = target_of(routing.requested, kinds[index], base)
            place = target, bool(kept and kept[index]), paths[index] if paths else ""
            try:
                array = _convert(array, routing, target)
            except Unsupported as problem:
                path = describe(array_paths(tree)[index])
                raise problem.kind(f"{self._operation}: {path} {problem}") from None
            owner = owner_of(type(array))
            changes = target != owner or (leaves_host and not place[1])
            if owner != "dlpack" and (
                places.get(id(array), place) != place or (changes and load(owner).is_plain(array))
            ):
                array = array[...]  # it may also stand where it is to stay as it is
            places[id(array)] = place
            moved.append(array)
        # Some kinds of TensorDict make their entries anew each time that they are opened.
        if any(
            new is not old or type(new) is Movable for new, old in zip(moved, arrays, strict=True)
        ) or ("tensordict" in sys.modules and _has_tensordict(tree)):
            batch = unflatten(tree, iter(moved))
        return batch, tuple(dict.fromkeys(kinds)), places

    def _blame(self, batch: Any) -> str | None:
        with contextlib.suppress(ValueError):
            arrays, tree = flatten(self._operation, batch)
            leaves = [*other_leaves(tree), *zip(array_paths(tree), arrays, strict=True)]
            return next((path for path, value in leaves if not pickles(value)), None)
        return None


def pickles(value: Any) -> bool:
    try:
        _Pickler(io.BytesIO(), {}, None).dump(value)
    except Exception:
        return False
    return True


END_MESSAGE = pickle.dumps(("end",))


def error_message(kind: type[BaseException], message: str, cause: BaseException | None) -> bytes:
    return pickle.dumps(("error", errors.ship(kind, message, cause)))


def _mark_movable(device: str, value: Any, _is_data: bool) -> Any:
    return Movable(value, device) if is_movable(value) else value


def _has_tensordict(tree: TreeSpec) -> bool:
    return any(build.__module__ == tensordicts.__name__ for build, _ in containers_in(tree))


def _convert(array: Any, routing: Routing, target: str) -> Any:
    if isinstance(array, DeferredRows):
        # An object of its own for each place that it stands in
        return array.as_kind(target) if array.source.is_known_to_parent() else array.gather()
    if owner_of(type(array)) == "dlpack":
        importer = routing.requested if kind_of(type(array)) == "dlpack" else target
        view = foreign.import_array(array, importer)
        array = array if view is None else view
    if owner_of(type(array)) != "torch":
        return array
    torch: Any = load("torch")
    if target != "torch" and not torch.is_plain(array):
        return torch.to_plain(array)
    return array.detach() if array.requires_grad else array


class _Pickler(pickle.Pickler):
    """Leaves a gap for each plain array, as if for a buffer that travels out of band."""

    def __init__(
        self, file: io.BytesIO, places: dict[int, _Place], routing: Routing | None
    ) -> None:
        gaps: list[pickle.PickleBuffer] = []
        super().__init__(
            file, 5, buffer_callback=lambda buffer: not (gaps and gaps[-1] is buffer and gaps.pop())
        )
        self._gaps, self._places, self._routing = gaps, places, routing
        self.staged: list[Any] = []
        self.modes: list[Mode] = []
        self.leaves: list[_Leaf] = []
        self.moves = False  # whether it has met a Movable

    def reducer_override(self, value: Any) -> Any:
        owner = owner_of(type(value))
        if owner == "dlpack":
            return self._reduce_other(value)
        source: Any = load(owner)
        routing = self._routing
        target, kept, path = self._places.get(id(value), _AS_IT_IS)
        if not source.is_plain(value) or (target is None and _means_more(value)):
            device = None if kept or routing is None else routing.torch_device
            return NotImplemented if owner == "numpy" else source.reduce(value, device)
        target, dtype = target or owner, source.dtype_name(value.dtype)
        uploads = not kept and routing is not None and routing.uploads(target, dtype)
        exposed, swap_unit, channels_last = source.expose(value, target == owner)
        leaf = target, kept, path, tuple(value.shape), dtype, uploads, channels_last
        return self._leave_gap(exposed, (swap_unit, uploads), leaf)

    def _reduce_other(self, value: Any) -> Any:
        if isinstance(value, DeferredRows):
            return self._reduce_rows(value)
        self.moves |= type(value) is Movable
        if self._routing is not None and tensordicts.is_container(type(value)):
            # Built by the parent, where its entries have their device and their rows.
            build, state, keys, children = tensordicts.open_collection(value)
            return build, (state, keys, list(children))
        registered = _registered_reducer(type(value))
        return registered(value) if registered else NotImplemented

    def _reduce_rows(self, rows: DeferredRows) -> Any:
        """The ids travel, and the parent gathers."""
        routing, dtype = self._routing, rows.source.dtype_name
        if dtype is None or not rows.source.is_known_to_parent():
            return _itself, (rows.gather(),)
        _, kept, path = self._places.get(id(rows), _AS_IT_IS)
        uploads = not kept and routing is not None and routing.uploads(rows.forebay_kind, dtype)
        leaf = rows.forebay_kind, kept, path, rows.shape, dtype, uploads, False
        return self._leave_gap(rows.ids, rows.mode(uploads), leaf)

    def _leave_gap(self, staged: Any, mode: Mode, leaf: _Leaf) -> Any:
        self.staged.append(staged)
        self.modes.append(mode)
        self.leaves.append(leaf)
        self._gaps.append(pickle.PickleBuffer(bytearray()))
        return _itself, (self._gaps[-1],)


def _registered_reducer(kind: type) -> Any:
    """What the program gave `ForkingPickler.register`. That table is private to multiprocessing.

    Those of torch and tensordict are left out: they would move arrays into /dev/shm.
    """
    reducer = getattr(ForkingPickler, "_extra_reducers", {}).get(kind)
    library = (getattr(reducer, "__module__", None) or "").partition(".")[0]
    return None if library in ("torch", "tensordict") else reducer


def _means_more(array: Any) -> bool:
    return type(array) is np.matrix or getattr(array, "requires_grad", False)


def _itself(array: Any) -> Any:
    return array


class Deserializer:
    """The parent's side: reads the note at the front of a lane. Most are like earlier ones."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._known: dict[bytes, BatchSpec] = {}
        self._known_bytes = 0

    def read(self, lane: _native.Lane) -> BatchSpec | BatchError | EndOfStream | None:
        """None if the worker was lost."""
        data = lane.spec()
        if len(data) <= _LARGEST_KNOWN and (spec := self._known.get(data)):
            return spec
        if not data:
            return None
        kind, *parts = pickle.loads(data)
        if kind != "batch":
            return BatchError(errors.land(parts[0])) if kind == "error" else END_OF_STREAM
        kinds, leaves, skeleton, warnings, moves = parts
        if moves and (self._placement.shares or 1) > 1:
            message = f"{self._placement.operation}: the batch {CANNOT_SPLIT}"
            return BatchError(TypeError(message))
        spec = BatchSpec(TransferPlan(self._placement), None, warnings, skeleton)
        spec.plan.bytes = len(skeleton)  # what is not arrays takes memory too
        try:
            if kinds:
                self._placement.choose(kinds)
            for leaf in leaves:
                self._expect(spec.plan, leaf)
        except Unsupported as problem:
            refusal = Refused(len(spec.plan.leaves), problem)
            return BatchError(spec.explain(refusal, len(leaves)))
        except (RuntimeError, ValueError) as error:  # the framework cannot use the device
            return BatchError(error)
        if len(data) <= _LARGEST_KNOWN:
            self._remember(data, spec)
        return spec

    def _remember(self, data: bytes, spec: BatchSpec) -> None:
        if self._known_bytes + len(data) > _KNOWN_BYTES:
            self._known.clear()
            self._known_bytes = 0
        self._known_bytes += len(data)
        self._known[data] = spec

    def _expect(self, plan: TransferPlan, leaf: _Leaf) -> None:
        target, kept, path, shape, dtype, uploaded, channels_last = leaf
        place = self._placement.place(target, kept, dtype, path)
        if uploaded != bool(place.gpus):
            raise Unsupported(
                f"is {target}'s, which was first imported by a worker. Import it before iterating.",
                RuntimeError,
            )
        plan.expect(place, shape, dtype, channels_last)
