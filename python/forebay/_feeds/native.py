"""Batches gathered from arrays by native threads, and by the consumer's while it would wait."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _native
from .._batch import LocalPacking, Note, Remark, Signal
from .._delivery import Delivery
from .._frameworks import load, numpy_adapter, owner_of
from . import Feed, count_threads


class NativeSource:
    """Arrays of numbers, their rows as the gather reads them, and how they make up a batch."""

    def __init__(
        self,
        arrays: Sequence[Any],
        rows: Sequence[_native.Rows],
        nest: Callable[[Sequence[Any]], Any],
        kinds: Sequence[str] = (),
    ) -> None:
        """`kinds` are the arrays' frameworks, if any was converted to NumPy."""
        self.rows = tuple(rows)
        self._kinds = kinds
        self._nest = nest
        # As they are now, like the rows: the user may reshape an array in place.
        self._forms = [(owner_of(type(a)), a.dtype, tuple(a.shape[1:])) for a in arrays]
        self._tensors = [(a.detach(), a.data_ptr()) for a in arrays if owner_of(type(a)) == "torch"]

    def is_in_place(self) -> bool:
        """Whether each tensor's bytes are still where `rows` reads them: torch may move them."""
        return all(tensor.data_ptr() == address for tensor, address in self._tensors)

    def example(self, count: int) -> Any:
        """A batch of that many rows, which takes no memory."""
        leaves = []
        for owner, dtype, row_shape in self._forms:
            shape = (count, *row_shape)
            if owner == "torch":
                leaves.append(load("torch").empty((), dtype, None, False)[0].expand(shape))
            else:
                leaves.append(np.broadcast_to(np.zeros((), dtype), shape))
        if self._kinds:
            leaves = list(map(numpy_adapter.standing_for, self._kinds, leaves))
        return self._nest(leaves)


def rows_in_memory(operation: str, array: Any) -> _native.Rows:
    owner = owner_of(type(array))
    # A view of its own, which keeps the memory if the user's object is pointed elsewhere.
    view = array.detach() if owner == "torch" else array.view()
    exposed, swap_unit, _ = load(owner).expose(view, False)
    return _native.Rows.in_memory(operation, exposed, swap_unit)


class Notes:
    """For batches that native threads lay out. `example` gives one of so many rows."""

    def __init__(self, delivery: Delivery, example: Callable[[int], Any]) -> None:
        self._example = example
        self._packing = LocalPacking(delivery.operation, delivery.placement, delivery.keep)
        self._plain: dict[int, Note] = {}  # by the number of rows
        self.to_device = [mode[1] for mode in self.plain(1).route.modes]

    def make(self, count: int, remarks: Sequence[Remark]) -> Note:
        note: Note = self._packing.pack(self._example(count), remarks)[2]
        return note

    def plain(self, count: int) -> Note:
        return self._plain.get(count) or self._plain.setdefault(count, self.make(count, ()))


class NativeFeed(Feed):
    """`count` gives a ticket's number of rows. None is begun before the lane's limit is raised."""

    def __init__(
        self,
        delivery: Delivery,
        workers: int,
        source: NativeSource,
        order: _native.Schedule | _native.Picks,
        count: Callable[[int], int],
        depth: int | None = None,
    ) -> None:
        self._source = source
        self._notes, self._count = Notes(delivery, source.example), count
        self._gatherer: _native.Gatherer | None = None
        threads = count_threads(delivery, workers)
        super().__init__(delivery, threads, depth)
        self.lane.set_limit(0)
        to_device = self._notes.to_device
        self._gatherer = _native.Gatherer(self.lane, source.rows, to_device, order, threads)

    def can_go_on(self) -> bool:
        return super().can_go_on() and self._source.is_in_place()

    def _front(self) -> tuple[int, Note | Signal]:
        assert self._gatherer is not None
        self._gatherer.help()
        ticket: Any = self.lane.front()
        return ticket, self._peek(ticket)

    def _peek(self, ticket: int) -> Note:
        return self._notes.plain(self._count(ticket))

    def stop(self) -> None:
        super().stop()
        if self._gatherer is not None:
            self._gatherer.stop()
