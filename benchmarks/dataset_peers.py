"""The peers that can read a Python dataset in batches, other than torch's DataLoader.

Each takes a `Job`. They deliver NumPy arrays or their own tensors, whichever costs them less.
"""

import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import numpy as np

from .datasets import Dataset
from .model import Array, Batch, Contender, Inputs, PeerLoader, Sample, Tensor, cpus

Leaves = tuple[Array, ...]
LARGE_BYTES = 1 << 20


def stack(samples: Sequence[Sample]) -> Leaves:
    return tuple(map(np.array, zip(*samples, strict=True)))  # quicker than np.stack


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    batch_size: int
    # With None, the dataset takes an array of indices.
    collate: Callable[[Sequence[Sample]], Leaves] | None = stack
    shuffle: bool = True
    is_heavy: bool = False  # even a small batch takes long, so nothing is gained by making several


class Batches:
    """Makes any batch of a job from its number, epoch after epoch."""

    def __init__(self, job: Job, inputs: Inputs) -> None:
        self.dataset, self.collate = job.dataset(inputs), job.collate
        self.size, self.shuffle, self._is_heavy = job.batch_size, job.shuffle, job.is_heavy
        self._order = functools.lru_cache(2)(partial(_order, len(self.dataset)))

    def indices(self, number: int) -> Array:
        epoch, at = divmod(number, len(self.dataset) // self.size)
        return self._order(epoch if self.shuffle else None)[at * self.size :][: self.size]

    def samples(self, number: int) -> list[Sample]:
        return [self.dataset[index] for index in self.indices(number).tolist()]

    def __call__(self, number: int) -> Leaves:
        if self.collate is None:
            return tuple(self.dataset[self.indices(number)])
        return self.collate(self.samples(number))

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self(0))

    @property
    def are_light(self) -> bool:
        return not self._is_heavy and self.nbytes < LARGE_BYTES

    @property
    def depth(self) -> int:
        """For each worker, and as Forebay's: more for light batches."""
        return 8 if self.are_light else 2


def _order(length: int, seed: int | None) -> Array:
    return np.arange(length) if seed is None else np.random.default_rng(seed).permutation(length)


def _several(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def torchdata(job: Job, workers: int, method: str = "thread") -> Contender:
    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        import torch
        from torchdata import nodes

        batches = Batches(job, inputs)

        def as_tensors(number: int) -> Batch:  # only these cross processes in shared memory
            return tuple(map(torch.from_numpy, batches(number)))

        mapped = nodes.ParallelMapper(
            nodes.IterableWrapper(range(count)),
            batches if method == "thread" else as_tensors,
            workers,
            method=method,
            multiprocessing_context="fork",
            prebatch=batches.depth if batches.are_light else None,
            snapshot_frequency=0,
        )
        yield from nodes.Loader(mapped)
        del mapped
        gc.collect()  # its workers stay until then

    setting = _several(workers, "thread" if method == "thread" else "worker")
    return Contender(f"torchdata nodes, {setting}", deliver, ("torchdata.nodes",))


def tf_data(job: Job) -> Contender:
    """Whole batches from NumPy, since each call into Python costs it much."""

    def deliver(inputs: Inputs, count: int) -> PeerLoader:
        import tensorflow as tf

        batches = Batches(job, inputs)
        dtypes = [leaf.dtype for leaf in batches(0)]

        def load(number: Tensor) -> Batch:
            return tuple(tf.numpy_function(lambda n: batches(int(n)), [number], dtypes))

        return tf.data.Dataset.range(count).map(load, cpus()).prefetch(batches.depth)

    return Contender("tf.data", deliver, ("tensorflow",))


def spdl_threads(job: Job, threads: int) -> Contender:
    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        from spdl.pipeline import PipelineBuilder

        batches = Batches(job, inputs)
        builder = PipelineBuilder().add_source(range(count))
        builder = builder.pipe(batches, concurrency=threads, output_order="input")
        pipeline = builder.add_sink(batches.depth).build(
            num_threads=threads, use_thread_output_queue=True
        )
        with pipeline.auto_stop():
            yield from pipeline

    return Contender(f"SPDL, {_several(threads, 'thread')}", deliver, ("spdl.pipeline",))


def through_an_arena(
    source: Callable[[], Iterator[Batch]], nbytes: int, depth: int
) -> Iterator[Batch]:
    """A process of SPDL's copies each batch into reused shared memory, which we get views of."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    # Batches may differ in size, and pages that are never written cost nothing.
    arena = SharedMemorySegmentPool(2 * nbytes + 4096, depth + 2)
    batches: Iterable[Batch] = iterate_in_subprocess(
        source, buffer_size=depth, mp_context="fork", arena=arena
    )
    return iter(batches)


def spdl_arenas(job: Job, workers: int) -> Contender:
    """An arena has one writer, so each worker gets its own, and they are read in turn."""

    def make(batches: Batches, numbers: range) -> Iterator[Leaves]:
        if batches.collate is not stack or batches.nbytes < LARGE_BYTES:
            yield from map(batches, numbers)
            return
        reused = batches(0)  # the arena has its copy before the next batch is asked for
        for number in numbers:
            for leaf, *rows in zip(reused, *batches.samples(number), strict=True):
                np.stack(rows, out=leaf)
            yield reused

    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        batches = Batches(job, inputs)
        sources = [partial(make, batches, range(first, count, workers)) for first in range(workers)]
        streams = [through_an_arena(each, batches.nbytes, batches.depth) for each in sources]
        yield from map(next, islice(cycle(streams), count))

    return Contender(f"SPDL, {workers} workers with arenas", deliver, ("spdl.pipeline",))


def grain(job: Job, workers: int = 0, threads: int = 0) -> Contender:
    """Workers stack large batches straight into shared memory, and pickle small ones."""

    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        from grain import MapDataset, ReadOptions, experimental, multiprocessing

        batches = Batches(job, inputs)
        reading = ReadOptions(threads, threads)
        if job.collate is None:
            ready = MapDataset.range(count).map(batches).to_iter_dataset(reading)
        else:
            samples = MapDataset.source(batches.dataset)
            samples = (samples.shuffle(seed=0) if job.shuffle else samples).repeat()
            if workers and batches.nbytes >= LARGE_BYTES and job.shuffle:
                ready = samples.to_iter_dataset(reading).batch(job.batch_size)
            else:  # workers then take whole batches, which keeps the order
                ready = samples.batch(job.batch_size, batch_fn=job.collate).to_iter_dataset(reading)
        if workers:
            if batches.nbytes < LARGE_BYTES:
                options = experimental.DatasetOptions(min_shm_size=LARGE_BYTES)
                ready = experimental.WithOptionsIterDataset(ready, options)
            ahead = batches.depth // 2  # in the worker, and as many again here
            ready = ready.mp_prefetch(multiprocessing.MultiprocessingOptions(workers, ahead))
        iterator = iter(ready)
        yield from islice(iterator, count)
        iterator.close()

    setting = _several(threads, "thread") if threads else _several(workers, "worker")
    return Contender(f"Grain, {setting}", deliver, ("grain",), is_slow_to_start=workers > 0)


def dali(job: Job, workers: int = 0) -> Contender:
    """Its external source, with outputs that are handed over and not copied."""

    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        from nvidia.dali import Pipeline, fn

        batches = Batches(job, inputs)
        # It stacks large samples faster than NumPy, but spends tens of microseconds on each.
        gathers = job.collate is stack and batches.nbytes >= job.batch_size * LARGE_BYTES // 8

        def source(number: int) -> Batch:
            if not gathers:
                return batches(number)
            return [list(map(np.asarray, x)) for x in zip(*batches.samples(number), strict=True)]

        pipeline = Pipeline(
            job.batch_size, cpus(), None, py_num_workers=max(workers, 1), py_start_method="fork"
        )
        with pipeline:
            leaves = fn.external_source(source, len(batches(0)), batch=True, parallel=workers > 0)
            pipeline.set_outputs(*leaves)
        for _ in range(count):
            yield tuple(np.from_dlpack(leaf.as_tensor()) for leaf in pipeline.run())

    return Contender(f"DALI, {workers} workers", deliver, ("nvidia.dali",))
