"""torch's own iterator, for the loaders that Forebay cannot stand in for."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..._tree.types import Nest
from . import formats

if TYPE_CHECKING:
    from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter


class Untracked:
    """An epoch of which nothing is known but whether it has ended."""

    exhausted = False

    def state(self) -> formats.Saved:
        return formats.blank("untracked") | {"exhausted": self.exhausted}


class StockIterator:
    """Takes torch's batches through `move`, and tells `track` of each epoch."""

    def __init__(
        self,
        stock: "_BaseDataLoaderIter",
        move: Callable[[Iterator[object]], Iterator[object]],
        track: Callable[[], Untracked],
    ) -> None:
        self._stock, self._move, self._track = stock, move, track
        self._batches, self._epoch = move(stock), track()

    def _reset(self, loader: "DataLoader[object]", first_iter: bool = False) -> None:
        self._stock._reset(loader, first_iter)
        self._batches, self._epoch = self._move(self._stock), self._track()

    def __iter__(self) -> "StockIterator":
        return self

    def __next__(self) -> Nest:
        # After a call, Python could act on a Ctrl-C and lose the batch; not after a loop's own.
        for batch in self._batches:
            return batch
        self._epoch.exhausted = True
        raise StopIteration

    def __len__(self) -> int:
        return len(self._stock)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name == "_stock":
            raise AttributeError(name)
        return getattr(self._stock, name)
