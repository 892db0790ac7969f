"""Ways to read a Python generator ahead: Forebay's and the others'.

Each takes a `Source`, which makes the generator, and returns a contender.
"""

import importlib
import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

import forebay as fb

from .dataset_peers import through_an_arena
from .model import DROP_IN, FOREBAY, Array, Contender, Inputs, PeerLoader, cpus

Source = Callable[[Inputs, int], Iterator[Array]]

BARE_THREAD = "thread + queue.Queue"


def in_turn(inputs: Inputs, count: int) -> Iterator[Array]:
    """The source that costs nothing: the inputs themselves, over and over."""
    return islice(cycle(inputs), count)


def copied(inputs: Inputs, count: int) -> Iterator[Array]:
    """For peers that only pass references, so that they too capture each batch."""
    return (array.copy() for array in in_turn(inputs, count))


def forebay(source: Source, name: str = FOREBAY, **options: Any) -> Contender:
    return Contender(name, lambda *given: fb.prefetch(source(*given), "cpu", **options))


def bare_thread(source: Source, depth: int, name: str = BARE_THREAD) -> Contender:
    def deliver(inputs: Inputs, count: int) -> Iterator[Array]:
        ready: queue.Queue[Array] = queue.Queue(depth)

        def fill() -> None:
            for batch in source(inputs, count):
                ready.put(batch)

        threading.Thread(target=fill, daemon=True).start()
        for _ in range(count):
            yield ready.get()

    return Contender(name, deliver)


def data_loader(source: Source, depth: int, workers: int, drop_in: bool = False) -> Contender:
    """A generator cannot be shared out, so `workers` is 0 or 1."""
    name, module = (DROP_IN, "forebay.torch") if drop_in else ("DataLoader", "torch.utils.data")

    def deliver(inputs: Inputs, count: int) -> PeerLoader:
        from torch.utils.data import IterableDataset

        class Batches(IterableDataset[Array]):
            def __iter__(self) -> Iterator[Array]:
                return source(inputs, count)

        kind = importlib.import_module(module).DataLoader
        if not workers:
            return kind(Batches(), None)
        return kind(
            Batches(),
            None,
            num_workers=workers,
            prefetch_factor=depth,
            multiprocessing_context="fork",
        )

    return Contender(f"{name}, num_workers={workers}", deliver, ("torch", module))


def tf_data(source: Source, depth: int) -> Contender:
    """The source's batches must have the first input's shape and dtype."""

    def deliver(inputs: Inputs, count: int) -> PeerLoader:
        import tensorflow as tf

        signature = tf.TensorSpec(inputs[0].shape, inputs[0].dtype)
        batches = tf.data.Dataset.from_generator(
            lambda: source(inputs, count), output_signature=signature
        )
        return batches.prefetch(depth)

    return Contender("tf.data", deliver, ("tensorflow",))


def torchdata(source: Source, depth: int, name: str = "torchdata") -> Contender:
    def deliver(inputs: Inputs, count: int) -> PeerLoader:
        from torchdata import nodes

        batches = nodes.IterableWrapper(source(inputs, count))
        return nodes.Loader(nodes.Prefetcher(batches, depth, snapshot_frequency=0))

    return Contender(name, deliver, ("torchdata.nodes",))


def spdl(source: Source, depth: int, name: str = "SPDL") -> Contender:
    def deliver(inputs: Inputs, count: int) -> Iterator[Array]:
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(source(inputs, count)).add_sink(depth)
        pipeline = builder.build(num_threads=1, use_thread_output_queue=True)
        with pipeline.auto_stop():
            yield from pipeline

    return Contender(name, deliver, ("spdl.pipeline",))


def spdl_arena(source: Source, depth: int) -> Contender:
    """The source's batches must be no larger than the first input."""

    def deliver(inputs: Inputs, count: int) -> Iterator[Array]:
        return through_an_arena(partial(source, inputs, count), inputs[0].nbytes, depth)

    return Contender("SPDL, a worker with an arena", deliver, ("spdl.pipeline",))


def dali(source: Source, depth: int) -> Contender:
    """Its external source, which copies. A row is a sample."""

    def deliver(inputs: Inputs, count: int) -> Iterator[Array]:
        from nvidia.dali import Pipeline, fn

        pipeline = Pipeline(len(inputs[0]), cpus(), None, prefetch_queue_depth=depth)
        with pipeline:
            pipeline.set_outputs(fn.external_source(source(inputs, count)))
        for _ in range(count):
            yield np.from_dlpack(pipeline.run()[0].as_tensor())

    return Contender("DALI", deliver, ("nvidia.dali",))


def grain(prepare: Callable[[Array], Array], depth: int, threads: int, name: str) -> Contender:
    """Grain reads by index, so it takes the inputs in turn and applies `prepare` to each."""

    def deliver(inputs: Inputs, count: int) -> PeerLoader:
        from grain import MapDataset, ReadOptions

        batches = MapDataset.source(inputs).repeat()[:count].map(prepare)
        return batches.to_iter_dataset(ReadOptions(threads, prefetch_buffer_size=depth))

    return Contender(name, deliver, ("grain",))
