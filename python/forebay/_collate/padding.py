"""Which leaves are padded, how far and with what."""

from collections.abc import Mapping, Sequence
from numbers import Number

import numpy as np

from .._frameworks import DType, load
from .._tree.types import Nest
from .sample_spec import Column
from .stacked import Stacked


class Padding:
    def __init__(self, operation: str, pad: Nest, multiple: int) -> None:
        by_path = isinstance(pad, Mapping)
        if not all(
            isinstance(fill, Number | np.bool_) for fill in (pad.values() if by_path else [pad])
        ):
            raise TypeError(
                f"{operation}: pad is {pad!r}. Give a number, or a dict of numbers by leaf path, "
                'such as {"tokens": 0, "labels": -100}.'
            )
        self._operation, self._multiple = operation, multiple
        self._only = None if by_path else pad
        self._by_path = {str(path): fill for path, fill in pad.items()} if by_path else {}
        self._fills: dict[tuple[str, DType], bytes] = {}

    @property
    def paths(self) -> frozenset[str]:
        """Empty if there is one value, for whichever leaf varies."""
        return frozenset(self._by_path)

    def mark(self, columns: Sequence[Column]) -> None:
        """Says which columns may vary."""
        for column in columns:
            column.may_vary = self._fill_for(column) is not None
        known = {path for column in columns for path in (column.path, column.position)}
        if unknown := self._by_path.keys() - known:
            listing = ", ".join(f'"{column.path}"' for column in columns[:20])
            raise ValueError(
                f'{self._operation}: pad names "{min(unknown)}", but the samples\' leaves are '
                f"{listing}{', ...' * (len(columns) > 20)}."
            )

    def apply(self, stacks: Sequence[Stacked]) -> None:
        """Pads those of the stacks that need it. Each one's column may vary."""
        if self._only is not None and len(stacks) > 1:
            varying = [stack for stack in stacks if stack.stacker.varies(stack.index)]
            if len(varying) > 1:
                example = ", ".join(f'"{stack.column.path}": {self._only!r}' for stack in varying)
                raise ValueError(
                    f"{self._operation}: {len(varying)} leaves vary in length, and one value may "
                    f"not suit them all. Give each its own, as in pad={{{example}}}."
                )
            arrays = [stack for stack in stacks if len(stack.stacker.shape(stack.index)) > 1]
            if len(arrays) > 1 and self._multiple > 1:  # a later batch may have none that varies
                raise ValueError(
                    f"{self._operation}: the samples hold {len(arrays)} arrays, and one pad value "
                    f"cannot tell which to round up to pad_multiple={self._multiple}. Name the "
                    f'leaf, as in pad={{"{(varying or arrays)[0].column.path}": {self._only!r}}}.'
                )
            stacks = varying or arrays
        for stack in stacks:
            shape = stack.stacker.shape(stack.index)
            if len(shape) > 1:
                length = -(-shape[1] // self._multiple) * self._multiple
                if length != shape[1] or stack.stacker.varies(stack.index):
                    stack.stacker.pad(stack.index, length, self._element(stack.column))

    def _fill_for(self, column: Column) -> Nest:
        return self._by_path.get(column.path, self._by_path.get(column.position, self._only))

    def _element(self, column: Column) -> bytes:
        key = column.path, column.dtype
        if key not in self._fills:
            adapter = load(column.owner)
            fill = self._fill_for(column)
            number = fill.item() if isinstance(fill, np.generic) else fill
            try:
                element, stored, is_exact = adapter.element(number, column.dtype)
                overflowed = abs(stored) == np.inf and abs(number) != np.inf
                fits = stored == number if is_exact else not overflowed
            except (ArithmeticError, RuntimeError, TypeError, ValueError):
                fits = False
            if not fits:
                raise ValueError(
                    f"{self._operation}: {column.name} has dtype "
                    f"{adapter.dtype_name(column.dtype)}, which cannot hold the pad value "
                    f"{fill!r}. Choose another, or widen the dtype."
                )
            self._fills[key] = element
        return self._fills[key]
