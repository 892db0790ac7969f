"""Makes and reads each framework's arrays, and sends batches through each pipeline."""

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
import torch

import forebay as fb
from forebay._tree.walker import flatten

TYPES = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array, "tensorflow": tf.Tensor}
KINDS = list(TYPES)
BIG_ROW = 1 << 16  # elements that give a leaf a block of its own


def make(kind, array):
    if kind == "torch":
        flat = torch.from_numpy(array.copy().reshape(-1).view(np.uint8))
        return flat.view(getattr(torch, array.dtype.name)).reshape(array.shape)
    return {"numpy": np.copy, "jax": jnp.array, "tensorflow": tf.constant}[kind](array)


def content(array):
    """Its dtype's name, its shape and its bytes."""
    if isinstance(array, torch.Tensor):
        raw = array.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return str(array.dtype).removeprefix("torch."), tuple(array.shape), raw
    array = np.asarray(array)
    return array.dtype.name, array.shape, array.tobytes()


def assert_same(got, kind, expected):
    assert isinstance(got, TYPES[kind]), type(got)
    assert kind != "numpy" or type(got) is np.ndarray
    assert content(got) == content(expected)


def noise(dtype, shape, seed=0):
    values = np.random.default_rng(seed).integers(0, 2 if dtype == "bool" else 100, shape)
    return np.asarray(values).astype(dtype)


def _prefetched(**settings):
    return lambda batches, **options: list(fb.prefetch(batches, **options, **settings))


def _queued(batches, **options):
    with fb.Queue(None, **options) as queue:
        for batch in batches:
            queue.put_many(batch)
        return [queue.get_many(len(flatten("test", batch)[0][0])) for batch in batches]


def _loaded(**settings):
    def run(batches, **options):
        with fb.Loader(batches, 1, collate=lambda one: one[0], **options, **settings) as loader:
            return list(loader)

    return run


# Each delivers a list of batches as they are.
PIPELINES = {
    "prefetch": _prefetched(),
    "prefetch inline": _prefetched(depth=0),
    "prefetch borrowing": _prefetched(borrow=True),
    "queue": _queued,
    "loader thread": _loaded(workers=1, mode="thread"),
    "loader process": _loaded(workers=1),
}
