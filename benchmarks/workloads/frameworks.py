"""Large batches delivered as JAX arrays and TensorFlow tensors, beside NumPy's"""

import dataclasses
from collections.abc import Callable, Iterator
from itertools import repeat

import numpy as np

from .. import peers
from ..model import FOREBAY, Array, Batch, Case, Contender, Inputs, PeerLoader, Tensor, within
from . import large_arrays, sample_queue

NAMES = {"numpy": FOREBAY, "jax": "Forebay as JAX", "tensorflow": "Forebay as TensorFlow"}
TARGETS = [within(1.15, NAMES["numpy"], NAMES[each]) for each in ("jax", "tensorflow")]
GRAIN = "Grain + device_put"


def as_each(make: Callable[[str], Contender]) -> list[Contender]:
    return [
        Contender(name, make(framework).deliver, (framework,)) for framework, name in NAMES.items()
    ]


def await_arrays(batch: Batch) -> None:
    """JAX may still be copying when it returns an array."""
    for leaf in batch if isinstance(batch, tuple | list) else [batch]:
        if hasattr(leaf, "block_until_ready"):
            leaf.block_until_ready()


def put_by_jax(peer: Contender) -> Contender:
    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        import jax

        return map(jax.device_put, peer.deliver(inputs, count))

    return dataclasses.replace(peer, name=GRAIN, deliver=deliver, needs=(*peer.needs, "jax"))


def aligned_copy(array: Array) -> Tensor:
    """On the CPU, JAX takes an array that is aligned to 64 bytes without copying it again."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64)
    copy[...] = array
    return copy


def grain_batches(inputs: Inputs, count: int) -> PeerLoader:
    from grain import MapDataset, ReadOptions

    batches = MapDataset.source(list(repeat(inputs, count)))
    copied = batches.map(lambda batch: tuple(map(aligned_copy, batch)))
    return copied.to_iter_dataset(ReadOptions(2, prefetch_buffer_size=2))


CASES = [
    Case(
        "prefetch of float32 [2000, 10000]",
        large_arrays.make_inputs,
        [
            *as_each(lambda framework: peers.forebay(peers.in_turn, framework=framework)),
            put_by_jax(peers.grain(aligned_copy, 2, threads=2, name=GRAIN)),
        ],
        batches=10,
        warm_up=4,
        step=await_arrays,
        targets=TARGETS,
        is_paired=True,
        turns=12,
    ),
    Case(
        "Queue of float32 [64, 30, 49, 512] and [64, 30]",
        lambda: sample_queue.make_batch(sample_queue.LARGE),
        [
            *as_each(lambda framework: sample_queue.forebay(sample_queue.put_many, 1, framework)),
            put_by_jax(Contender(GRAIN, grain_batches, ("grain",), share=0.5)),
        ],
        batches=8,
        warm_up=6,
        step=await_arrays,
        targets=TARGETS,
        is_paired=True,
        turns=8,
    ),
]
