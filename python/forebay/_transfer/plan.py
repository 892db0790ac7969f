"""How each array of a batch travels, and what it arrives as."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .. import _native
from .._frameworks import Unsupported, foreign, kind_of, load, owner_of, slots_adapter
from .._frameworks.deferred_rows import DeferredRows
from .._tree.buffers import capture_items
from .placement import LeafPlacement, Placement
from .splitting import Shares, bounds, cut

# A leaf in the lane: shape, dtype, GPU, channels last?, delivered in its own block?, carrier
_Staged = tuple[Any, Any, int | None, bool, bool, Any]
# For the lane: swap unit, to the device? For deferred rows, also their table, and ids from a GPU?
Mode = tuple[int, bool] | tuple[int, bool, int, bool]
Sent = Callable[[], list[Any]]


class Holder(Protocol):
    """A lane with the batch at its front, or a queue's claim on it."""

    def share(self, index: int, /) -> _native.Memory: ...
    def hand_over(self, targets: list[Any], stream: int, /) -> None: ...
    def hand_over_shares(
        self, shard: int, shares: list[tuple[int, int, int]], stream: int, /
    ) -> None: ...


class Refused(Exception):  # noqa: N818
    """Unsupported, with the number of the array, for someone who knows its path."""

    def __init__(self, index: int, problem: Unsupported, kind: type[Exception] | None = None):
        self.index, self.text, self.kind = index, str(problem), kind or problem.kind


class TransferPlan:
    __slots__ = (
        "_follows_stream",
        "_streams",
        "_tables",
        "bytes",
        "leaves",
        "modes",
        "placement",
        "sends",
        "unstaged_bytes",
    )

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.leaves: list[_Staged | Callable[[], Any]] = []
        self.modes: list[Mode] = []
        self.sends: dict[int, LeafPlacement] = {}  # the arrays that their framework takes further
        self.bytes = self.unstaged_bytes = 0
        self._streams: list[tuple[Any, int]] = []  # each carrier and GPU that the lane writes for
        self._follows_stream = False
        self._tables: tuple[object, ...] = ()  # which a GPU may read until the batch is delivered

    # Planning. Each of these adds one array, and raises Unsupported.

    def add(
        self, array: Any, target: str, kept: bool, path: str, borrow: bool, staged: list[Any]
    ) -> None:
        """Appends to `staged` what the lane is to copy, if anything."""
        placement, owner = self.placement, owner_of(type(array))
        if owner == "dlpack":
            if isinstance(array, DeferredRows) and (name := array.source.dtype_name):
                place = placement.place(target, kept, name, path)
                self.expect(place, array.shape, name)
                staged.append(array.ids)
                self.modes.append(array.mode(bool(place.gpus)))
                self._tables += (array.source,)
                return
            array = self._convert(array, target, kept, path, borrow)
            if array is None:
                return
            owner = owner_of(type(array))
        source: Any = load(owner)
        if not source.is_plain(array):
            if owner == "numpy":
                # Strings, objects, dates, records and masked arrays stay what they are, on the host
                held = array if borrow else array.copy()
                if held.dtype.hasobject and not borrow:
                    capture_items(held)
                self.hold(held)
                return
            if owner == target:
                self._carry(array, placement.place(target, kept), borrow)
                return
            array = source.to_plain(array)

        name = source.dtype_name(array.dtype)
        place = placement.place(target, kept, name, path)
        if borrow and not place.gpus and (same := place.carrier.adopt(array)) is not None:
            place.framework.dtype_named(name)
            self.bytes += array.nbytes
            self.unstaged_bytes += array.nbytes
            self.hold(same, place)
            return
        exposed, swap_unit, channels_last = source.expose(array, source is place.framework)
        self.expect(place, array.shape, name, channels_last)
        staged.append(exposed)
        self.modes.append((swap_unit, bool(place.gpus)))

    def _convert(self, array: Any, target: str, kept: bool, path: str, borrow: bool) -> Any:
        """Makes NumPy's or torch's of it, or else adds it and returns None."""
        if isinstance(array, DeferredRows):
            return array.gather()
        placement, kind = self.placement, kind_of(type(array))
        source: Any = None if kind == "dlpack" else load(kind)
        if source and not source.holds_numbers(array):
            return self.hold(array)
        usual = placement.place(target, kept) if kept else placement.usual_place(target)
        if kind == usual.framework.NAME and not kept:
            if kind == "cupy":
                return self._carry(array, usual, borrow)
            if borrow or usual.framework.moves_itself(array):
                return self._carry(array, placement.place(target, False, "", path), borrow)
        importer = placement.requested if kind == "dlpack" else target
        stays_on_gpu = bool(usual.gpus) and not (kept or usual.devices)
        view = foreign.import_array(array, importer, stays_on_gpu)
        if view is None:
            return self.hold(array)
        return self._carry(view, usual, borrow) if kind_of(type(view)) == "cupy" else view

    def _carry(self, array: Any, place: LeafPlacement, borrow: bool) -> None:
        if place.devices:
            self.hold(place.framework.capture(array, borrow), place)
        else:
            gpu = place.gpus[0] if place.gpus else None
            self._follows_stream |= gpu is not None
            self.leaves.append(place.framework.carry(array, gpu, borrow))

    def hold(self, array: Any, place: LeafPlacement | None = None) -> None:
        """One that needs nothing of the lane."""
        if place and place.devices:
            self.sends[len(self.leaves)] = place
        self.leaves.append(lambda: array)

    def expect(
        self, place: LeafPlacement, shape: Any, dtype_name: str, channels_last: bool = False
    ) -> None:
        """One that the lane will bring."""
        dtype, carrier = place.framework.dtype_named(dtype_name), place.carrier
        size = math.prod(shape) * dtype.itemsize
        self.bytes += size
        if place.devices:
            self.sends[len(self.leaves)] = place
        gpu = place.gpus[0] if place.gpus else None
        if gpu is not None and (carrier, gpu) not in self._streams:
            self._streams += [(carrier, each) for each in place.gpus]
            self._follows_stream |= not place.devices
        in_place = gpu is None and size >= _native.BIG_LEAF_BYTES
        self.leaves.append((shape, dtype, gpu, channels_last, in_place, carrier))

    # Arrival

    def receive(self, holder: Holder) -> list[Any]:
        """The carriers' arrays. Raises Refused. May be repeated after any failure."""
        arrays: list[Any] = []
        destinations: list[Any] = []
        streams = self._streams
        apart: list[tuple[int, int, _Staged]] = []
        if self.sends:
            self.check_consumer()
        for leaf_plan in self.leaves:
            if callable(leaf_plan):
                try:
                    arrays.append(leaf_plan())
                except Unsupported as problem:
                    raise Refused(len(arrays), problem, RuntimeError) from None
                continue
            shape, dtype, gpu, channels_last, in_place, carrier = leaf_plan
            array = destination = None
            if in_place:
                array = carrier.wrap(holder.share(len(destinations)), shape, dtype, channels_last)
            elif gpu is None or len(streams) == 1:
                array, destination = carrier.empty(shape, dtype, gpu, channels_last)
            else:
                apart.append((len(arrays), len(destinations), leaf_plan))
            arrays.append(array)
            destinations.append(destination)
        stream = streams[0][0].current_stream(streams[0][1]) if len(streams) == 1 else 0
        holder.hand_over(destinations, stream)
        if apart:
            self._receive_apart(holder, apart, arrays, len(destinations))
        return arrays

    def can_go_ahead(self) -> bool:
        """Whether it may be received early: nothing in it follows the stream that is current."""
        return bool(self.sends) and not self._follows_stream

    def check_consumer(self) -> None:
        for index, place in self.sends.items():
            if place.framework.NAME == "tensorflow":
                try:
                    place.framework.check_consumer()
                except Unsupported as problem:
                    raise Refused(index, problem) from None
                return

    def _receive_apart(
        self, holder: Holder, apart: list[tuple[int, int, _Staged]], arrays: list[Any], leaves: int
    ) -> None:
        """Device leaves that need several streams: one for each GPU, and each framework."""
        gpus = self.placement.gpus
        for index, _, _ in apart:
            arrays[index] = Shares()
        for position, (carrier, gpu) in enumerate(self._streams):
            shard, wanted = position % len(gpus), [(0, 0, 0)] * leaves
            for index, leaf, (shape, dtype, _, channels_last, _, own) in apart:
                if own is carrier:
                    rows = bounds(shape[0], len(gpus))[shard] if shape else range(1)
                    row_bytes = math.prod(shape[1:]) * dtype.itemsize
                    part = (len(rows), *shape[1:]) if shape else ()
                    array, address = carrier.empty(part, dtype, gpu, channels_last)
                    arrays[index].append(array)
                    wanted[leaf] = address, rows.start * row_bytes, len(rows) * row_bytes
            if len(gpus) > 1:
                holder.hand_over_shares(shard, wanted, carrier.current_stream(gpu))
            else:
                holder.hand_over([each[0] or None for each in wanted], carrier.current_stream(gpu))
        for index, _, _ in apart if len(gpus) == 1 else ():
            arrays[index] = arrays[index][0]

    def send(self, arrays: list[Any]) -> Sent:
        """Starts the frameworks' own transfers of what was received. Raises Refused."""
        arrays, count = list(arrays), self.placement.shares or 1
        groups: dict[Any, list[tuple[int, int, Any, Any]]] = {}
        for index, place in self.sends.items():
            array = arrays[index]
            parts = array if type(array) is Shares else [array] if count == 1 else cut(array, count)
            arrays[index] = Shares([None] * count)
            for shard, (part, device) in enumerate(zip(parts, place.devices, strict=True)):
                in_slot = type(part) is slots_adapter.Landed
                try:
                    part = part if in_slot else place.framework.prepare(part, device)
                except Unsupported as problem:
                    raise Refused(index, problem) from None
                key = place.framework, shard if in_slot else None
                groups.setdefault(key, []).append((index, shard, part, device))
        started = [self._start(sender, slot, group) for (sender, slot), group in groups.items()]
        places = [[each[:2] for each in group] for group in groups.values()]

        def finish() -> list[Any]:
            for group, result in zip(places, started, strict=True):
                for (index, shard), array in zip(group, result(), strict=True):
                    arrays[index][shard] = array
            return [a[0] if count == 1 and type(a) is Shares else a for a in arrays]

        return finish

    def _start(
        self, sender: Any, slot_shard: int | None, group: list[tuple[int, int, Any, Any]]
    ) -> Callable[[], Sequence[Any]]:
        _, _, parts, devices = zip(*group, strict=True)
        if slot_shard is not None:
            return slots_adapter.send(sender, parts, devices[0], self.placement.transfers)
        return sender.send(parts, devices, self.placement.transfers)  # type: ignore[no-any-return]

    def largest(self) -> tuple[int, tuple[int, ...]]:
        """The number and the shape of the largest array in the lane."""
        staged = [
            (i, leaf_plan) for i, leaf_plan in enumerate(self.leaves) if not callable(leaf_plan)
        ]
        index, leaf_plan = max(staged, key=lambda each: math.prod(each[1][0]) * each[1][1].itemsize)
        return index, tuple(leaf_plan[0])
