"""`as_source`, which recognises datasets for both loaders."""

import sys

from .images.images import Images
from .rows import rows_of
from .source import Dataset, NotNative, Source


class DatasetSource(Source):
    """Any dataset, which Python indexes."""

    def __init__(self, dataset: Dataset, why_not_native: str) -> None:
        self._dataset, self.why_not_native = dataset, why_not_native

    @property
    def dataset(self) -> Dataset:
        return self._dataset


def as_source(dataset: Dataset) -> Source:
    """Goes by what the dataset's `__getitem__` is known to do, never by what it resembles."""
    if isinstance(dataset, Source):
        return dataset
    try:
        return dataset._as_source() if isinstance(dataset, Images) else rows_of(dataset)
    except NotNative as reason:
        return DatasetSource(dataset, str(reason))


def fetches_batches(dataset: object) -> bool:
    """Whether its `__getitems__` gives the samples that `__getitem__` would, each its own."""
    subset = getattr(sys.modules.get("torch.utils.data"), "Subset", None)
    for base in type(dataset).__mro__:
        if base is subset:  # which may only call `__getitem__` of one that refills a buffer
            return fetches_batches(getattr(dataset, "dataset", None))
        if "__getitems__" in vars(base) or "__getitem__" in vars(base):
            return callable(vars(base).get("__getitems__"))
    return False
