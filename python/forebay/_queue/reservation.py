"""Room in a queue, lent to a producer as NumPy arrays."""

from collections.abc import Callable

import numpy as np

from .._frameworks import Buffer, Unsupported, load
from .._tree.buffers import capture
from .._tree.types import Nest
from .._tree.walker import describe
from .schema import Mismatch, Objects, Schema

OPERATION = "Queue.reserve"


class Lender:
    """The Python half of a reservation, which the native context manager calls."""

    def __init__(self, schema: Callable[[], Schema], objects: Objects, rows: int) -> None:
        self._schema, self._objects, self._rows = schema, objects, rows
        self._memories: list[Buffer] = []
        self._leaves: list[Nest] = []
        self._nest: Nest = None
        self._keys = range(0)

    def lend(self, memories: list[Buffer]) -> Nest:
        schema = self._schema()
        self._memories = memories
        self._leaves = [None] * len(schema.paths)
        for column, memory in zip(schema.columns, memories, strict=False):
            try:
                dtype = load("numpy").dtype_named(column.dtype_name)
            except Unsupported as problem:
                raise TypeError(f"{OPERATION}: {describe(column.path)} {problem}") from None
            self._leaves[column.leaf] = np.ndarray((self._rows, *column.shape), dtype, memory)
        for leaf in schema.object_leaves:
            self._leaves[leaf] = [None] * self._rows
        self._nest = schema.build(self._leaves)
        return self._nest

    def finish(self, succeeded: bool) -> None:
        schema, memories, lent, nest = self._schema(), self._memories, self._leaves, self._nest
        self._memories, self._leaves, self._nest = [], [], None
        for column, memory in zip(schema.columns, memories, strict=False):
            memory.read_only = True  # or NumPy would let the flag be set again
            lent[column.leaf].flags.writeable = False
        if not succeeded:
            return
        leaves = schema.leaves_of(OPERATION, nest)
        for column in schema.columns:
            if leaves[column.leaf] is not lent[column.leaf]:
                raise Mismatch(
                    f"{OPERATION}: {describe(column.path)} was replaced, not filled. Assign to "
                    "its elements, with [:]. Nothing was stored."
                )
            try:
                column.check_range(lent[column.leaf])
            except Unsupported as problem:
                raise schema.refusal(OPERATION, column, problem) from None
        lists = [capture(leaves[leaf], not schema.columns) for leaf in schema.object_leaves]
        self._keys = self._objects.add(schema.rows_of(OPERATION, lists, self._rows))
        if self._keys:
            np.ndarray(self._rows, np.int64, memories[-1])[:] = self._keys

    def undo(self) -> None:
        self._objects.discard(self._keys)
