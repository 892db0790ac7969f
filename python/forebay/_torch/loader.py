"""`forebay.torch.DataLoader`."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch.utils.data

from .. import _lifetime
from .._delivery import Delivery, Underlay
from .._frameworks import torch_private
from .._keep import KeepOnHost
from .._prefetch import prefetch
from .._receiver import closed_error
from . import OPERATION, epoch, lightning, pinning
from .books import Books
from .iterator import LoaderIterator

_T_co = TypeVar("_T_co", covariant=True)
_Self = TypeVar("_Self", bound="DataLoader[Any]")
_OWN_OPTIONS = ("device", "keep_on_host")
_PIPES = tuple(
    getattr(torch.utils.data, name)
    for name in ("IterDataPipe", "MapDataPipe")
    if hasattr(torch.utils.data, name)
)


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's DataLoader, with the same batches in the same order, and two more arguments.

    Args:
        device: Where batches arrive: "cuda", "cuda:1", "auto", "cpu" or a `torch.device`. With
            None, they stay as they are made. With a device, `pin_memory` is not needed.
        keep_on_host: Paths of leaves that do not go to the device, such as "lengths" or "1".
    """

    framework = "torch"

    def __new__(cls, *_args: Any, **options: Any) -> Any:
        if cls is not DataLoader and (given := [name for name in _OWN_OPTIONS if name in options]):
            own = inspect.signature(DataLoader.__init__).parameters
            lightning.advertise(cls.__init__, [own[name] for name in given])
        return super().__new__(cls)

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Any = None,
        keep_on_host: Iterable[str | int] = (),
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        # Trainers build the loader again from attributes that are named as its arguments.
        if device is not None or not hasattr(self, "device"):  # a subclass may have set it
            self.device = device
        self.keep_on_host = keep_on_host
        if isinstance(keep_on_host, Iterator):
            self.keep_on_host = list(keep_on_host)
            lightning.replace_argument(self, keep_on_host, self.keep_on_host)
        KeepOnHost(OPERATION, self.keep_on_host)
        self._forebay_books = Books()

    __new__.__signature__ = inspect.signature(__init__)  # type: ignore[attr-defined]

    def __iter__(self) -> Any:
        books = self._books()
        if books.closed:
            raise closed_error(OPERATION)
        return self._iterate(
            books.delivery(self.device, self.keep_on_host), self.device is not None
        )

    def _iterate(self, delivery: Delivery, moves: bool) -> Any:
        books = self._books()
        on_gpu = moves and delivery.placement.leaves_host("torch")
        if not self._can_stand_in():
            stock = super().__iter__()
            if not moves:
                return stock
            device, keep = delivery.placement.device, delivery.keep.paths
            return iter(
                prefetch(stock, device, framework="torch", depth=0, keep_on_host=keep, borrow=True)
            )

        iterator = torch_private.persistent_iterator(self)
        if isinstance(iterator, LoaderIterator) and iterator.delivery is not delivery:
            iterator.close()
        if not (isinstance(iterator, LoaderIterator) and iterator.can_go_on):
            if self.num_workers:
                self.check_worker_number_rationality()
            pins = self.pin_memory and not on_gpu and pinning.can_pin(self.pin_memory_device)
            iterator = LoaderIterator(self, books, delivery, moves, pins)
            books.iterators.add(iterator)
        iterator.begin(books.saved)
        books.saved = None
        if self.persistent_workers and self.num_workers > 0:
            torch_private.keep_iterator(vars(self), iterator)
        return iterator

    def _can_stand_in(self) -> bool:
        """DataPipes are seeded and sharded by code of torch's that only its iterator runs."""
        return not isinstance(self.dataset, _PIPES) and torch_private.can_stand_in(
            self, self.num_workers > 0, self.pin_memory
        )

    def _books(self) -> Books:
        books: Books = self._forebay_books
        if books.pid != os.getpid():
            books = vars(self)["_forebay_books"] = Books(books.saved)
        return books

    def __len__(self) -> int:
        if isinstance(self.dataset, torch.utils.data.IterableDataset):
            self._books().promised_length = len(self.dataset)  # type: ignore[arg-type]
        return super().__len__()

    def state_dict(self) -> dict[str, Any]:
        """The latest iterator's position after its last delivered batch, as plain JSON."""
        books = self._books()
        if isinstance(self.dataset, torch.utils.data.IterableDataset) or not self._can_stand_in():
            return epoch.wrap_state(None, resumable=False)
        state = books.saved or (books.latest.state() if books.latest else None)
        if state and lightning.is_saving_a_finished_epoch():
            state = state | {"exhausted": True}
        return epoch.wrap_state(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator give the rest of that epoch or, if it was over, the next one."""
        books = self._books()
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        books.saved, books.latest = epoch.unwrap_state(state, sampler), None

    def stats(self) -> dict[str, Any]:
        """Totals over all epochs so far. The manual explains each."""
        return self._books().stats()

    @_lifetime.unless_finalizing
    def close(self) -> None:
        """Ends every iterator and its workers. Further iteration raises `forebay.Closed`."""
        self._books().close()

    def __enter__(self: _Self) -> _Self:
        return self

    @_lifetime.unless_finalizing
    def __exit__(self, *_exception: object) -> None:
        DataLoader.close(self)

    def __getstate__(self) -> dict[str, Any]:
        attributes = vars(self) | {"_forebay_books": Books(self._forebay_books.saved)}
        torch_private.keep_iterator(attributes, None)
        return attributes

    def _forebay_underlay(self) -> Underlay | None:
        own = type(self).__iter__ is DataLoader.__iter__ and self._can_stand_in()
        return _Underlay(self) if own else None


class _Underlay:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self.delivery = loader._books().delivery(loader.device, loader.keep_on_host)

    def iterate(self, delivery: Delivery) -> Iterator[Any]:
        if self._loader._books().closed:
            raise closed_error(OPERATION)
        return self._loader._iterate(delivery, True)  # type: ignore[no-any-return]

    def release(self, delivery: Delivery) -> None:
        for iterator in list(self._loader._books().iterators):
            if iterator.delivery is delivery:
                iterator.close(wait=True)
