"""prefetch and Queue to a GPU, alone and beside a step (needs a GPU and torch)"""

from collections.abc import Iterable, Iterator

import numpy as np

import forebay as fb
from forebay._tools import gpus

from .. import gpu
from ..model import FOREBAY, Batch, Case, Contender, Inputs, Results, Target, faster
from . import large_arrays, sample_queue

STEP_ALONE = "the step alone"
LAUNCHES = {"short": 2, "long": 40}


def make_arrays() -> Inputs:
    rows, columns = large_arrays.SHAPE
    random = np.random.default_rng(0)
    return [random.random((gpus.sized(rows, 4), columns), np.float32) for _ in range(4)]


def make_samples() -> Inputs:
    *outer, width = sample_queue.LARGE
    return sample_queue.make_batch((*outer, gpus.sized(width, 1)))


def each_alone(inputs: Inputs) -> list[Inputs]:
    return [[array] for array in inputs]


def all_together(inputs: Inputs) -> list[Inputs]:
    return [inputs]


def prefetched(inputs: Inputs, count: int) -> Iterable[Batch]:
    return fb.prefetch(gpu.in_turn(each_alone(inputs), count), "cuda", framework="torch")


def borrowed(inputs: Inputs, count: int) -> Iterable[Batch]:
    pinned = gpu.as_tensors(each_alone(inputs), lambda tensor: tensor.pin_memory())
    return fb.prefetch(gpu.in_turn(pinned, count), "cuda", borrow=True)


def resident(inputs: Inputs, count: int) -> Iterator[Batch]:
    return gpu.in_turn(gpu.as_tensors(each_alone(inputs), lambda tensor: tensor.cuda()), count)


def queued(inputs: Inputs, count: int) -> Iterator[Batch]:
    size = sample_queue.BATCH
    with fb.Queue(sample_queue.CAPACITY, "cuda", framework="torch", batch_size=size) as samples:
        yield from sample_queue.exchange(
            lambda: samples.put_many(tuple(inputs)), lambda: samples.get_many(size), 1, count
        )


def peers(batches: gpu.Batches) -> list[Contender]:
    return [gpu.plain_copy(batches), gpu.expert(batches)]


def against_the_longer(results: Results) -> float:
    longer = max(results[name].seconds for name in (STEP_ALONE, gpu.BARE_COPY))
    return results[FOREBAY].seconds / longer


PREFETCH = gpu.contender(FOREBAY, prefetched)
RESIDENT = Contender(STEP_ALONE, resident, ("torch",), is_limit=True)
NEAR_THE_LINK = [faster(0.9, gpu.BARE_COPY)]

CASES = [
    Case(
        "prefetch over float32 [2000, 10000]",
        make_arrays,
        [
            gpu.bare_copy(each_alone),
            *peers(each_alone),
            PREFETCH,
            gpu.contender("Forebay borrowing pinned arrays", borrowed),
        ],
        batches=100,
        warm_up=10,
        targets=NEAR_THE_LINK,
        on_gpu=True,
    ),
    Case(
        "Queue of float32 [64, 30, 49, 512] and [64, 30]",
        make_samples,
        [gpu.bare_copy(all_together), *peers(all_together), gpu.contender(FOREBAY, queued)],
        batches=60,
        warm_up=10,
        targets=NEAR_THE_LINK,
        on_gpu=True,
    ),
    *(
        Case(
            f"prefetch over float32 [2000, 10000], with a {length} step",
            make_arrays,
            [
                gpu.bare_copy(each_alone),
                *(
                    gpu.stepping(each, launches)
                    for each in (RESIDENT, *peers(each_alone), PREFETCH)
                ),
            ],
            batches=100,
            warm_up=10,
            targets=[Target("time against the longer of step and copy", against_the_longer, 1.03)],
            on_gpu=True,
        )
        for length, launches in LAUNCHES.items()
    ),
]
