"""torch's own DataLoader. It reports nothing, so `forebay profile` replaces two of its methods."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ..._base.events import Description, RunsIn
from ..._pipeline.context import count_samples, name_of

if TYPE_CHECKING:
    from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

MODULE = "torch.utils.data.dataloader"


class Method(NamedTuple):
    owner: str
    name: str
    describe: Callable[..., Description]  # takes the instance
    starts_pass: bool


def describe_loader(loader: "DataLoader[object]") -> Description:
    return _describe(loader.dataset, loader.num_workers, loader.persistent_workers)


def _describe_iterator(batches: "_BaseDataLoaderIter") -> Description:
    return _describe(batches._dataset, batches._num_workers, batches._persistent_workers)


def _describe(dataset: object, workers: int, persistent: bool) -> Description:
    runs_in: RunsIn = "process" if workers else "loop"
    return Description(
        "stock", name_of(dataset), runs_in, workers, persistent, count_samples(dataset)
    )


# The iterator's names are private to torch. Where one is missing, its loaders go unwatched.
METHODS = [
    Method("DataLoader", "__iter__", describe_loader, True),
    Method("_BaseDataLoaderIter", "__next__", _describe_iterator, False),
]
