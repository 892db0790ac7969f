"""Sources whose samples are rows of arrays, and the index maps over them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._frameworks import kind_of, load, owner_of
from .._frameworks.base import Array
from .arrays import Arrays, as_array
from .native_rows import Column, NativeRows, Nester
from .npy import NpyFile
from .source import Dataset, NotNative, Source, check_unchanged

MAX_NESTING = 16  # of `Subset`s and `ConcatDataset`s
MAX_MAPPED_SAMPLES = 1 << 28  # for which a `Loader` keeps a row number each

Indices = NDArray[np.int64]


class RowSource(Source):
    """Samples that are rows of one or more `parts`, whose rows are numbered end to end."""

    is_native = True
    is_mapped = False  # whether a sample's index may differ from its row's number

    def __init__(self, dataset: Dataset, parts: Sequence["Columns"]) -> None:
        self._dataset, self.parts, self.length = dataset, parts, len(dataset)
        self.row_count = sum(len(part.arrays[0]) for part in parts)

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    def describe(self) -> str:
        count = sum(len(part.arrays) for part in self.parts)
        return f"rows of {count} array{'s' * (count > 1)}"

    def native(self) -> NativeRows | None:
        """Indexed as the dataset is. None if an index map does not fit, which Python will say."""
        numbers = self.all_rows() if self.is_mapped else None
        if self.is_mapped and numbers is None:
            return None
        return self.by_row(self.parts[0].nest, None, numbers)

    def by_row(
        self, nest: Nester, framework: str | None, numbers: Indices | None = None
    ) -> NativeRows:
        """Indexed by row number, or through `numbers`. Leaves arrive as `framework`'s, if given."""
        arrays, kinds = [part.arrays for part in self.parts], self.parts[0].kinds
        return NativeRows(arrays, numbers, nest, framework or kinds, self.has_changed)

    def locate(self, indices: Indices) -> Indices | None:
        """The samples' row numbers, as the index maps are now. None if one is out of range."""
        return _wrapped(indices, self.row_count)

    def all_rows(self) -> Indices | None:
        length = len(self._dataset)
        return self.locate(np.arange(length)) if length <= MAX_MAPPED_SAMPLES else None

    def has_changed(self) -> bool:
        """Whether the dataset now has other arrays. Their values and the indices may change."""
        raise NotImplementedError

    def frozen(self, copy: Callable[[Column], Column]) -> "RowSource":
        """One that later changes to the dataset do not reach."""
        raise NotImplementedError


class Columns(RowSource):
    """Arrays side by side. `find` gives them as the dataset has them now."""

    def __init__(
        self,
        dataset: Dataset,
        find: Callable[[], Sequence[Column]],
        nest: Nester,
        kinds: Sequence[str] = (),
    ) -> None:
        """`kinds` are the arrays' frameworks, if any was converted to NumPy."""
        self.arrays, self.nest, self.kinds = tuple(find()), nest, tuple(kinds)
        if not all(map(_holds_numbers, self.arrays)):
            raise NotNative("one of its arrays is not a dense array of numbers on the host")
        if len({len(array) for array in self.arrays}) != 1:
            raise NotNative("its arrays differ in length")
        self._find, self._layout = find, list(map(_layout_of, self.arrays))
        super().__init__(dataset, [self])

    def form(self) -> str:
        """Equal for those whose arrays can be joined by position, so the order of names counts."""
        kinds = self.kinds or [kind_of(type(array)) for array in self.arrays]
        leaves = [
            f"{kind} {'file of ' * (type(array) is NpyFile)}{array.dtype}{list(array.shape[1:])}"
            for kind, array in zip(kinds, self.arrays, strict=True)
        ]
        return repr(self.nest(leaves))

    def has_changed(self) -> bool:
        try:
            return list(map(_layout_of, self._find())) != self._layout
        except (AttributeError, RuntimeError, TypeError):  # they are not plain arrays any more
            return True

    def frozen(self, copy: Callable[[Column], Column]) -> "Columns":
        arrays = list(map(copy, self.arrays))
        return Columns(self._dataset, lambda: arrays, self.nest, self.kinds)


class SubsetRows(RowSource):
    """The samples of `inner` that torch's `Subset` picks."""

    is_mapped = True

    def __init__(self, subset: Any, inner: RowSource, indices: Indices | None = None) -> None:
        self._subset, self._inner, self._indices = subset, inner, indices
        super().__init__(subset, inner.parts)

    def locate(self, indices: Indices) -> Indices | None:
        picked = _look_up(self._subset.indices if self._indices is None else self._indices, indices)
        return None if picked is None else self._inner.locate(picked)

    def has_changed(self) -> bool:
        return self._subset.dataset is not self._inner.dataset or self._inner.has_changed()

    def frozen(self, copy: Callable[[Column], Column]) -> "SubsetRows":
        indices = as_indices(self._subset.indices)
        kept = np.empty(0, np.int64) if indices is None else indices.copy()
        return SubsetRows(self._subset, self._inner.frozen(copy), kept)


class ConcatRows(RowSource):
    """The samples of several sources in turn, as torch's `ConcatDataset` has them."""

    def __init__(self, concat: Any, inner: Sequence[RowSource]) -> None:
        self._concat, self._inner = concat, inner
        self._ends = list(concat.cumulative_sizes)
        self._starts = np.array([0, *self._ends])
        self._first_rows = np.cumsum([0, *(each.row_count for each in inner)])
        self.is_mapped = any(each.is_mapped for each in inner)
        super().__init__(concat, [part for each in inner for part in each.parts])
        first, *others = dict.fromkeys(part.form() for part in self.parts)
        if others:
            raise NotNative(f"its datasets differ: one gives {first}, and another {others[0]}")
        if list(np.cumsum([len(each.dataset) for each in inner])) != self._ends:
            raise NotNative("one of its datasets has changed in length")

    def locate(self, indices: Indices) -> Indices | None:
        rows = _wrapped(indices, self._ends[-1])
        if rows is None or not self.is_mapped:
            return rows
        owners = np.searchsorted(self._starts, rows, "right") - 1
        order = np.argsort(owners, kind="stable")
        bounds = np.searchsorted(owners[order], np.arange(len(self._starts)))
        located = np.empty_like(rows)
        for owner in np.flatnonzero(np.diff(bounds)).tolist():
            places = order[bounds[owner] : bounds[owner + 1]]
            own = self._inner[owner].locate(rows[places] - self._starts[owner])
            if own is None:
                return None
            located[places] = own + self._first_rows[owner]
        return located

    def has_changed(self) -> bool:
        datasets = self._concat.datasets
        return (
            len(datasets) != len(self._inner)
            or self._concat.cumulative_sizes != self._ends
            or any(
                dataset is not each.dataset or each.has_changed()
                for dataset, each in zip(datasets, self._inner, strict=True)
            )
        )

    def frozen(self, copy: Callable[[Column], Column]) -> "ConcatRows":
        return ConcatRows(self._concat, [each.frozen(copy) for each in self._inner])


def rows_of(dataset: Any, level: int = 0) -> RowSource:
    """Raises NotNative, unless indexing the dataset is known to give just rows of numbers."""
    kind, data = type(dataset), sys.modules.get("torch.utils.data")
    if level > MAX_NESTING:
        raise NotNative(f"it is nested more than {MAX_NESTING} levels deep")
    if isinstance(dataset, Arrays):
        check_unchanged(dataset, Arrays)
        return Columns(dataset, lambda: dataset._arrays, dataset._nest, dataset._kinds)
    if data and isinstance(dataset, data.TensorDataset):
        check_unchanged(dataset, data.TensorDataset, "tensors")
        return Columns(dataset, lambda: dataset.tensors, tuple)
    if data and isinstance(dataset, data.Subset):
        check_unchanged(dataset, data.Subset, "indices")
        inner = rows_of(dataset.dataset, level + 1)
        if len(dataset) and _look_up(dataset.indices, np.zeros(1, np.int64)) is None:
            raise NotNative("the indices of its Subset are neither ints, int32 nor int64")
        return SubsetRows(dataset, inner)
    if data and isinstance(dataset, data.ConcatDataset):
        check_unchanged(dataset, data.ConcatDataset)
        return ConcatRows(dataset, [rows_of(each, level + 1) for each in dataset.datasets])
    if kind is not NpyFile and kind_of(kind) in ("dlpack", "cupy"):
        raise NotNative(f"{kind.__name__}.__getitem__ is called for each sample")
    array = as_array("dataset", dataset) if kind_of(kind) in ("jax", "tensorflow") else dataset
    return Columns(dataset, lambda: [array], _only, [kind_of(kind)])


def _only(leaves: Sequence[object]) -> object:
    return leaves[0]


def _holds_numbers(array: Column) -> bool:
    if type(array) is NpyFile:
        return array.dtype.kind in "fiubc"
    owner = owner_of(type(array))
    is_plain = owner != "dlpack" and type(array) is not np.matrix and load(owner).is_plain(array)
    return is_plain and len(array.shape) > 0


def _layout_of(array: Column) -> tuple[object, ...]:
    if isinstance(array, np.ndarray | NpyFile):
        return id(array), array.shape, array.dtype
    place = array.data_ptr(), array.stride()
    return id(array), place, array.shape, array.dtype, array.requires_grad


def _wrapped(indices: Indices, length: int) -> Indices | None:
    """With negative ones counted from the end."""
    return _look_up(range(length), indices)


def _look_up(table: object, indices: Indices) -> Indices | None:
    """`table[indices]`. None if an index is out of range, or an item is not a plain integer."""
    found = np.empty_like(indices)
    if type(table) not in (list, tuple, range) and (table := _as_array(table)) is None:
        return None
    return found if _native.look_up(table, indices, found) else None


def as_indices(indices: Array) -> Indices | None:
    """A dense array, or None unless they are plain integers."""
    if type(indices) in (list, tuple, range):
        return _look_up(indices, np.arange(len(indices)))
    array = _as_array(indices)
    return None if array is None else np.ascontiguousarray(array, np.int64)


def _as_array(indices: Array) -> NDArray[np.signedinteger] | None:
    """A view of an array or a tensor of 32 or 64 bits."""
    if owner_of(type(indices)) == "torch" and load("torch").is_plain(indices):
        indices = indices.numpy() if str(indices.dtype) in ("torch.int32", "torch.int64") else None
    is_plain = type(indices) is np.ndarray and indices.ndim == 1
    return indices if is_plain and indices.dtype in (np.int32, np.int64) else None
