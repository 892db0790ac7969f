"""Room in a queue, lent to a producer as NumPy arrays."""

from typing import Any

import numpy as np

from . import _native
from ._frameworks import Unsupported, load
from ._nest import describe
from ._schema import Objects, Schema

OPERATION = "Queue.reserve"


class Reservation:
    """A context manager for one use. Dropping it unused abandons the room."""

    def __init__(
        self, schema: Schema, objects: Objects, filling: _native.Filling, rows: int
    ) -> None:
        self._schema, self._objects, self._filling, self._rows = schema, objects, filling, rows
        self._memories: list[Any] = []
        self._leaves: list[Any] = []
        self._entered = False

    def __enter__(self) -> Any:
        if self._entered:
            raise RuntimeError(f"{OPERATION}: a reservation serves one `with` block.")
        self._entered = True
        try:
            return self._lend()
        except BaseException:
            self._filling.abandon()
            raise

    def _lend(self) -> Any:
        schema = self._schema
        self._memories = [*self._filling.memories()]
        self._leaves = [None] * len(schema.paths)
        for column, memory in zip(schema.columns, self._memories, strict=False):
            try:
                dtype = load("numpy").dtype_named(column.dtype_name)
            except Unsupported as problem:
                raise TypeError(f"{OPERATION}: {describe(column.path)} {problem}") from None
            self._leaves[column.leaf] = np.ndarray((self._rows, *column.shape), dtype, memory)
        for leaf in schema.object_leaves:
            self._leaves[leaf] = [None] * self._rows
        return schema.build(self._leaves)

    def __exit__(self, kind: type[BaseException] | None, *_details: object) -> None:
        try:
            for column, memory in zip(self._schema.columns, self._memories, strict=False):
                memory.read_only = True  # or NumPy would let the flag be set again
                self._leaves[column.leaf].flags.writeable = False
            if kind is None:
                self._commit()
        finally:
            self._filling.abandon()  # unless committed
            self._memories, self._leaves = [], []

    def _commit(self) -> None:
        lists = [self._leaves[leaf] for leaf in self._schema.object_leaves]
        keys = self._objects.add(self._schema.rows_of(OPERATION, lists, self._rows))
        if keys:
            np.ndarray(self._rows, np.int64, self._memories[-1])[:] = keys
        try:
            self._filling.commit()
        except _native.Closed:
            self._objects.discard(keys)
            raise
