"""The `Source` interface, and the two ways in which an executor runs one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .. import _native
from .._sampling.sampler import Task
from .._transfer.batch import Packed
from .._tree.types import Nest


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Nest: ...


class Source:
    """A dataset as both loaders read it. `as_source` makes one of any dataset.

    A subclass that has samples of its own gives `__len__`, `__getitem__` and `describe`, and
    `__getitems__` if it can fetch a batch's samples faster together.
    """

    is_native = False
    why_not_native = "it makes each sample in Python"

    @property
    def dataset(self) -> Dataset:
        """What is indexed for each sample, if Python makes the batches."""
        return self  # type: ignore[return-value]

    def describe(self) -> str:
        """What its samples are, in a few words, for `explain()`."""
        return f"the samples of {type(self.dataset).__name__}"

    def native(self) -> "NativeSource | None":
        """What native threads can read in its place, as the dataset is now."""
        return None


class NotNative(Exception):  # noqa: N818
    """A dataset cannot be read natively. The text says why."""


def check_unchanged(dataset: object, stock: type, *attributes: str) -> None:
    """Raises NotNative if a subclass, or the object, may make other samples than `stock` does."""
    kind = type(dataset)
    for name in ("__getitem__", "__getitems__", "__getattr__", "__len__", "set_epoch", *attributes):
        is_set = name not in attributes and name in getattr(dataset, "__dict__", ())
        if is_set or getattr(kind, name, None) is not getattr(stock, name, None):
            raise NotNative(f"{kind.__name__} has its own {name}")


class BatchReader:
    """Makes batches in Python, for one thread or worker, and writes them where they travel."""

    def read(self, task: Task) -> Packed | None:
        """The batch for a sampler's task. None if the source has ended."""
        raise NotImplementedError

    def release(self) -> None:
        """The batch has been put, or has failed."""

    def forget_error(self) -> None:
        """The error that `read` raised is in the lane, where Ctrl-C cannot lose it."""

    def cancel(self) -> None:
        """No further sample is wanted. Called from any thread."""

    def close(self) -> None:
        """Called last, on the thread that has read."""


class Gather:
    """The native threads that fill one lane from a `NativeSource`."""

    uses_python = False  # whether some samples are left to Python threads, through `serve`

    def help(self) -> None:
        """Works on the consumer's thread, for as long as that would otherwise wait."""
        raise NotImplementedError

    def failures(self, ticket: int) -> Sequence[tuple[int, Exception]]:
        """The samples that this batch lacks, each with its error."""
        return ()

    def serve(self, on_first_use: Callable[[], None]) -> None:
        """Does Python's part until it is stopped."""

    def stop(self) -> None:
        raise NotImplementedError


class NativeSource(Protocol):
    """A source that runs no Python for a sample."""

    shares_batches: bool  # whether all threads work on one batch, and not each on its own

    def example(self, count: int) -> object:
        """A batch of that many samples, which takes no memory."""

    def is_stale(self) -> bool:
        """Whether the dataset has changed in a way that it does not see."""

    def gather(
        self,
        lane: _native.Lane,
        sampler: _native.KeyedSampler | _native.QueuedSampler,
        threads: int,
        to_device: list[bool],
        skips: bool,
    ) -> Gather: ...
