"""Presents a source of batches to Keras, through its private `DataAdapter` interface.

The public `PyDataset` is read by index, in an order that Keras shuffles, and never says when a
pass begins. A stream cannot serve that without dropping or repeating batches.
"""

import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from ._collate.padding import Padding
from ._loading.loader import Loader
from ._nest import array_paths, flatten, unflatten
from ._prefetch import Prefetcher, is_one_shot, prefetch

OPERATION = "keras.dataset"
# How many batches Keras may read to build a model, besides those of one execution. Under a
# strategy, tf.data reads further ahead; its batches are on the host.
MOST_PEEKED = 16 if keras.backend.backend() == "tensorflow" else 4


def dataset(source: Iterable[Any] | Callable[[], Iterable[Any]]) -> Any:
    """Makes what `fit`, `evaluate` and `predict` accept, on any Keras back end.

    `source` is a `Loader`, or anything else that `prefetch` takes. A batch is `x`, `(x,)`,
    `(x, y)` or `(x, y, sample_weight)`.
    """
    backend = keras.backend.backend()
    if backend in ("torch", "jax") and keras.distribution.distribution() is None:
        batches = prefetch(source, framework=backend)
    else:  # tf.data, or the distribution, takes each batch from the host
        batches = prefetch(source, "cpu", framework="numpy")
    if is_one_shot(source):  # Keras knows how to peek at a generator
        return (_as_tuple(batch) for batch in batches)
    return _Adapter(batches, source._padding if isinstance(source, Loader) else None)


def _as_tuple(batch: Any) -> tuple[Any, ...]:
    parts = tuple(batch) if type(batch) in (list, tuple) else (batch,)
    if not 1 <= len(parts) <= 3:
        raise ValueError(
            f"{OPERATION}: a batch has {len(parts)} parts. Keras takes (x,), (x, y) or (x, y, "
            "sample_weight), so put several inputs into one tuple or dict."
        )
    return parts


def _padded_further(batches: list[Any], paths: frozenset[str]) -> Any:
    """The shapes of a later batch, since the first ones may have been padded to one length."""
    arrays, spec = flatten(OPERATION, batches[0])
    others = flatten(OPERATION, batches[-1])[0]
    alike = [array.shape[1:] for array in arrays] == [array.shape[1:] for array in others]
    for index, (path, array) in enumerate(zip(array_paths(spec), arrays, strict=True)):
        may_vary = paths & {path, path.removeprefix("0.")} if paths else alike
        if may_vary and array.ndim > 1:
            rows, length, *rest = array.shape
            arrays[index] = np.broadcast_to(np.zeros((), array.dtype), (rows, length + 1, *rest))
    return unflatten(spec, iter(arrays))


class _Passes:
    """Passes over a source, of which the newest can be rewound while it is near its start.

    Keras reads a batch or two to build the model, and starts again. That must not cost a loader
    an epoch, or the position that it was restored to.
    """

    def __init__(self, batches: Prefetcher) -> None:
        self._batches = batches
        self._lock = threading.Lock()  # tf.data reads on threads of its own
        self._rest: Iterator[Any] = iter(())
        self._peeked: list[Any] | None = None  # all of this pass so far, while that is little
        self.most_peeked = 0
        self._rewound = False
        self._reader = object()

    def rewind(self) -> None:
        with self._lock:
            self._rewound, self._reader = self._peeked is not None, object()

    def forget(self) -> None:
        with self._lock:
            self._peeked = self._peeked if self._rewound else None

    def read(self) -> Iterator[Any]:
        """Begins at its first `next()`, since Keras makes iterators that it never uses."""
        with self._lock:
            reader = self._reader = object()
            if not self._rewound:
                self._peeked, self._rest = [], map(_as_tuple, self._batches)
            self._rewound = False
            again = list(self._peeked or ())
        while again:
            yield again.pop(0)
        while (batch := self._next(reader)) is not None:
            yield batch

    def _next(self, reader: object) -> Any:
        with self._lock:
            batch = next(self._rest, None) if reader is self._reader else None
            if batch is not None and self._peeked is not None:
                is_little = len(self._peeked) < self.most_peeked
                self._peeked = [*self._peeked, batch] if is_little else None
            return batch


class _Adapter(DataAdapter):  # type: ignore[misc]
    def __init__(self, batches: Prefetcher, padding: Padding | None) -> None:
        self._batches, self._passes, self._padding = batches, _Passes(batches), padding
        self._signature: Any = None
        self._may_be_reset = False
        self.stats, self.close = batches.stats, batches.close

    @property
    def num_batches(self) -> int | None:
        """Keras asks when it takes the dataset, and just before the end of an epoch it gives up."""
        given = sys._getframe(1).f_locals
        for name in ("y", "sample_weight", "class_weight") if given.get("x") is self else ():
            if given.get(name) is not None:  # it would drop them in silence
                raise ValueError(
                    f"{OPERATION}: Keras cannot apply {name}= to this dataset. Make each batch "
                    "(x, y, sample_weight) instead."
                )
        if given.get("x") is self:
            self._passes.most_peeked = MOST_PEEKED + given.get("steps_per_execution", 1)
        self._may_be_reset = True
        try:
            return len(self._batches)
        except TypeError:
            return None

    @property
    def batch_size(self) -> None:
        return None

    def on_epoch_begin(self) -> None:
        self._may_be_reset = False

    def on_epoch_end(self) -> None:
        (self._passes.rewind if self._may_be_reset else self._passes.forget)()
        self._passes.most_peeked = 0  # the model is built

    def get_numpy_iterator(self) -> Any:
        return data_adapter_utils.get_numpy_iterator(self._passes.read())

    def get_torch_dataloader(self) -> Any:
        return self._passes.read()

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        batches = self._passes.read()
        if super_batch:
            return data_adapter_utils.super_batch_iterator(batches, super_batch, keras.ops.stack)
        return batches

    def get_tf_dataset(self) -> Any:
        import tensorflow as tf

        def read() -> Iterator[Any]:
            return map(keras.tree.lists_to_tuples, self._passes.read())

        if self._signature is None:
            first = list(itertools.islice(read(), 2))  # an axis that differs is left open
            if not first:
                raise ValueError(f"{OPERATION}: the source has no batches.")
            self._passes.rewind()
            if self._padding:
                first.append(_padded_further(first, self._padding.paths))
            self._signature = data_adapter_utils.get_tensor_spec(first)
        return tf.data.Dataset.from_generator(read, output_signature=self._signature).prefetch(1)
