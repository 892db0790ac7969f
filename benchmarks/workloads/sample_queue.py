"""Queue: producers put samples, and the consumer takes batches of 64"""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import numpy as np

import forebay as fb

from .. import dataset_peers, limits
from ..model import (
    FOREBAY,
    Array,
    Batch,
    Case,
    Contender,
    Inputs,
    PeerLoader,
    Target,
    faster,
    memory_within,
    within,
)

BATCH = 64
CAPACITY = 4 * BATCH
LARGE = (30, 49, 512)
SMALL = (16,)
LARGE_BATCH_BYTES = 4 * BATCH * (30 * 49 * 512 + 30)

FIFO_QUEUE = "tf.queue.FIFOQueue"
STACKED = "queue.Queue + np.stack"


def make_batch(shape: tuple[int, ...]) -> Inputs:
    """Every put holds this one batch, so the order in which producers arrive does not matter."""
    random = np.random.default_rng(0)
    return [random.random((BATCH, *each), np.float32) for each in (shape, shape[:1])]


def exchange(
    put: Callable[[], object], get: Callable[[], Batch], producers: int, count: int
) -> Iterator[Batch]:
    """Shares `count` calls of `put` among the producers, and yields as many results of `get`."""

    def produce(share: int) -> None:
        for _ in range(share):
            put()

    for first in range(producers):
        share = len(range(first, count, producers))
        threading.Thread(target=produce, args=(share,), daemon=True).start()
    for _ in range(count):
        yield get()


def forebay(
    put: Callable[[fb.Queue, Inputs], object], producers: int = 1, framework: str | None = None
) -> Contender:
    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        example = tuple(array[0] for array in inputs)
        with fb.Queue(
            CAPACITY, "cpu", framework=framework, batch_size=BATCH, example=example
        ) as samples:
            yield from exchange(
                lambda: put(samples, inputs), lambda: samples.get_many(BATCH), producers, count
            )

    return Contender(FOREBAY, deliver)


def put_many(samples: fb.Queue, inputs: Inputs) -> None:
    samples.put_many(tuple(inputs))


def put_each(samples: fb.Queue, inputs: Inputs) -> None:
    for sample in zip(*inputs, strict=True):
        samples.put(sample)


def reserve_only(samples: fb.Queue, _inputs: Inputs) -> None:
    with samples.reserve(BATCH):
        pass


def stacked(producers: int = 1) -> Contender:
    """Holds references until the get, so unlike the others it needs the source left unchanged."""

    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        samples: queue.Queue[tuple[Array, ...]] = queue.Queue(CAPACITY)
        whole_batch = threading.Lock()

        def put() -> None:
            with whole_batch:
                for sample in zip(*inputs, strict=True):
                    samples.put(sample)

        def get() -> list[Array]:
            taken = [samples.get() for _ in range(BATCH)]
            return [np.stack(leaves) for leaves in zip(*taken, strict=True)]

        return exchange(put, get, producers, count)

    return Contender(STACKED, deliver)


def fifo_queue(producers: int) -> Contender:
    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        import tensorflow as tf

        tensors = [tf.constant(array) for array in inputs]  # converted once, in its favour
        samples = tf.queue.FIFOQueue(CAPACITY, [tf.float32] * 2, [x.shape[1:] for x in inputs])
        return exchange(
            lambda: samples.enqueue_many(tensors),
            lambda: samples.dequeue_many(BATCH),
            producers,
            count,
        )

    return Contender(FIFO_QUEUE, deliver, ("tensorflow",))


def tf_data(inputs: Inputs, count: int) -> PeerLoader:
    import tensorflow as tf

    samples = tf.data.Dataset.from_generator(
        lambda: chain.from_iterable(zip(*inputs, strict=True) for _ in range(count)),
        output_signature=tuple(tf.TensorSpec(x.shape[1:], x.dtype) for x in inputs),
    )
    return samples.batch(BATCH, drop_remainder=True).prefetch(2)


def data_loader(inputs: Inputs, count: int) -> Iterable[Batch]:
    """Without workers, which would only add a trip through shared memory."""
    from torch.utils.data import DataLoader

    samples: Any = samples_of(inputs) * count
    return DataLoader(samples, BATCH)


def samples_of(inputs: Inputs) -> list[tuple[Array, ...]]:
    return list(zip(*inputs, strict=True))


def large(
    title: str, contenders: Sequence[Contender], batches: int, targets: Sequence[Target]
) -> Case:
    return Case(title, lambda: make_batch(LARGE), contenders, batches, warm_up=8, targets=targets)


LIMIT = limits.memcpy(repeat)
JOB = dataset_peers.Job(samples_of, BATCH, shuffle=False)
WITHOUT_ONEDNN = replace(
    fifo_queue(1), name=f"{FIFO_QUEUE}, without oneDNN", environment={"TF_ENABLE_ONEDNN_OPTS": "0"}
)
SPEED = [within(1.2, limits.MEMCPY), faster(15, FIFO_QUEUE)]
OWN_COST = Target("time for a batch", lambda r: r[FOREBAY].seconds * 1e3, 1, " ms")
STEADY_STATE = [
    memory_within("capacity + 3 batches", (CAPACITY // BATCH + 3) * LARGE_BATCH_BYTES),
    Target("blocks mapped", lambda r: max(t.host_allocations for t in r[FOREBAY].timings), 0, ""),
    # One fresh block in the 500 batches would be 92 faults on huge pages, and 47,000 without.
    Target(
        "page faults in a run", lambda r: 500 * r[FOREBAY].median(lambda t: t.page_faults), 91, ""
    ),
]

CASES = [
    large(
        "float32 [64, 30, 49, 512] and [64, 30] from one producer",
        [
            LIMIT,
            forebay(put_many),
            stacked().over(0.5),
            fifo_queue(1).over(0.5),
            WITHOUT_ONEDNN.over(0.125),
            Contender("tf.data", tf_data, ("tensorflow",), share=0.25),
            Contender("DataLoader, num_workers=0", data_loader, ("torch",), share=0.125),
            dataset_peers.torchdata(JOB, 2).over(0.5),
            dataset_peers.spdl_threads(JOB, 2).over(0.5),
            dataset_peers.grain(JOB, threads=2).over(0.5),
            dataset_peers.dali(JOB).over(0.25),
        ],
        40,
        SPEED,
    ),
    large(
        "the same from four",
        [LIMIT, forebay(put_many, 4), stacked(4).over(0.5), fifo_queue(4).over(0.5)],
        40,
        SPEED,
    ),
    large("the same from one, in steady state", [forebay(put_many)], 500, STEADY_STATE),
    large(
        "reserve with nothing written: the queue's own cost",
        [forebay(reserve_only)],
        500,
        [OWN_COST],
    ),
    Case(
        "pairs of float32 [16], put one at a time",
        lambda: make_batch(SMALL),
        [stacked(), forebay(put_each)],
        batches=500,
        targets=[faster(1, STACKED)],
    ),
]
