"""a Python dataset in worker processes: large samples, tiny ones, and beside a busy step"""

import multiprocessing
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat

import numpy as np

from .. import dataset_peers, datasets, limits
from ..datasets import DATA_LOADER, STATEFUL, Labelled
from ..model import (
    DROP_IN,
    FOREBAY,
    Batch,
    Case,
    Contender,
    Inputs,
    Results,
    Target,
    faster,
    within,
)

CACHED = "a cached batch"
STOCK, OURS, FRESH = f"{DATA_LOADER}, 2 workers", f"{DROP_IN}, 2 workers", ", not persistent"
LOADER, DEFAULTS = f"{FOREBAY}, 2 workers", f"{FOREBAY}, with its defaults"
SHORT_EPOCH = 6
SLEEP_S = 0.06


def make_images() -> Inputs:
    return [np.random.default_rng(0).random((128, 3, 224, 224), np.float32)]


def make_rows() -> Inputs:
    return [np.random.default_rng(0).random((1000, 16), np.float32)]


def in_order(inputs: Inputs, count: int) -> Iterator[Inputs]:
    for start in range(0, 64 * count, 64):
        first = start % len(inputs[0])
        yield [inputs[0][first : first + 64], np.arange(start, start + 64)]


def cached(inputs: Inputs, count: int) -> Iterator[Batch]:
    import torch

    return repeat([torch.from_numpy(each.copy()) for each in next(in_order(inputs, 1))], count)


def cached_beside_a_copy(inputs: Inputs, count: int) -> Iterator[Batch]:
    """The least that any loader must do: another process copies a batch during each step."""
    context = multiprocessing.get_context("fork")
    go = context.Semaphore(0)

    def copy_on_demand() -> None:
        target = inputs[0][:64].copy()
        while go.acquire():
            np.copyto(target, inputs[0][:64])

    copier = context.Process(target=copy_on_demand, daemon=True)
    copier.start()
    try:
        for batch in cached(inputs, count):
            go.release()
            yield batch
    finally:
        copier.kill()
        copier.join()


def tiny_operations(batch: Batch) -> None:
    import torch

    values = torch.as_tensor(batch[1][:16])
    for _ in range(4000):
        values = values + 1


def wait_per_epoch(results: Results) -> float:
    return results[FOREBAY].median(lambda t: t.seconds * t.wait_fraction) * SHORT_EPOCH * 1e3


IMAGES, FEW_IMAGES = partial(Labelled, 64 * 30), partial(Labelled, 64 * SHORT_EPOCH)
MANY_IMAGES, ROWS = partial(Labelled, 64 * 1000), partial(Labelled, 40_000)
IMAGE_JOB, ROW_JOB = dataset_peers.Job(IMAGES, 64), dataset_peers.Job(ROWS, 8)

CASES = [
    Case(
        "64 of float32 [3, 224, 224], epochs of 30 batches",
        make_images,
        [
            limits.memcpy(in_order),
            datasets.forebay(IMAGES, 64, LOADER, workers=2),
            datasets.forebay(IMAGES, 64, LOADER + FRESH, workers=2, persistent=False),
            datasets.forebay(IMAGES, 64, DEFAULTS, persistent=False),
            datasets.forebay(IMAGES, 64, f"{FOREBAY}, 2 threads", workers=2, mode="thread"),
            *(
                datasets.data_loader(IMAGES, 64, workers, persistent, name).over(share)
                for name, share in ((DROP_IN, 1), (DATA_LOADER, 0.5))
                for workers, persistent in ((2, True), (2, False), (0, False))
            ),
            datasets.data_loader(IMAGES, 64, 2, name=STATEFUL).over(0.25),
            dataset_peers.torchdata(IMAGE_JOB, 2).over(0.5),
            dataset_peers.torchdata(IMAGE_JOB, 2, "process").over(0.25),
            dataset_peers.tf_data(IMAGE_JOB).over(0.5),
            dataset_peers.spdl_arenas(IMAGE_JOB, 2),
            dataset_peers.spdl_threads(IMAGE_JOB, 2).over(0.5),
            dataset_peers.grain(IMAGE_JOB, threads=2).over(0.5),
            dataset_peers.grain(IMAGE_JOB, 2).over(0.25),
            dataset_peers.dali(IMAGE_JOB).over(0.5),
            dataset_peers.dali(IMAGE_JOB, 2).over(0.5),
        ],
        batches=60,
        warm_up=10,
        targets=[
            faster(5, STOCK, LOADER),
            faster(5, STOCK + FRESH, DEFAULTS),
            faster(5, STOCK, OURS),
            faster(5, STOCK + FRESH, OURS + FRESH),
            Target(
                f"{OURS}{FRESH}: peak memory against torch's",
                lambda r: r[OURS + FRESH].peak_bytes / r[STOCK + FRESH].peak_bytes,
                1,
            ),
        ],
        is_genuine=datasets.matches_labels,
        shows_serial=True,
    ),
    Case(
        f"the same in epochs of {SHORT_EPOCH}, with a step that sleeps {SLEEP_S * 1e3:.0f} ms",
        make_images,
        [
            datasets.forebay(FEW_IMAGES, 64, workers=2),
            datasets.data_loader(FEW_IMAGES, 64, 2, name=DROP_IN),
            datasets.data_loader(FEW_IMAGES, 64, 2),
        ],
        batches=2 * SHORT_EPOCH,
        warm_up=SHORT_EPOCH,
        step=lambda _: time.sleep(SLEEP_S),
        targets=[Target("all the waiting in an epoch", wait_per_epoch, 5, " ms")],
        is_genuine=datasets.matches_labels,
    ),
    Case(
        "the same within an epoch, with a step of 4,000 tiny torch operations",
        make_images,
        [
            datasets.forebay(MANY_IMAGES, 64, workers=2),
            Contender(CACHED, cached, ("torch",), is_limit=True),
            datasets.data_loader(MANY_IMAGES, 64, 2, name=DROP_IN),
            Contender(
                "cached, beside a bare copy", cached_beside_a_copy, ("torch",), is_limit=True
            ),
            dataset_peers.spdl_arenas(IMAGE_JOB, 2),
            datasets.data_loader(MANY_IMAGES, 64, 2),
        ],
        batches=5,
        warm_up=3,
        is_paired=True,
        turns=12,
        step=tiny_operations,
        targets=[within(1.05, CACHED), within(1.05, CACHED, DROP_IN)],
        is_genuine=datasets.matches_labels,
    ),
    Case(
        "8 of float32 [16]",
        make_rows,
        [
            datasets.forebay(ROWS, 8, LOADER, workers=2),
            datasets.forebay(ROWS, 8, f"{FOREBAY}, 0 workers", workers=0),
            datasets.forebay(ROWS, 8, f"{FOREBAY}, 0 workers, NumPy", workers=0, framework="numpy"),
            datasets.data_loader(ROWS, 8, 2, name=DROP_IN),
            replace(  # named so that the target does not count it
                datasets.data_loader(ROWS, 8, 2, name=DROP_IN, prefetch_factor=8),
                name=f"{DROP_IN}, prefetch_factor=8, 2 workers",
            ),
            datasets.data_loader(ROWS, 8, 0, name=DROP_IN),
            datasets.data_loader(ROWS, 8, 2).over(0.1),
            datasets.data_loader(ROWS, 8, 0),
            datasets.data_loader(ROWS, 8, 2, name=STATEFUL).over(0.05),
            dataset_peers.torchdata(ROW_JOB, 1).over(0.5),
            dataset_peers.torchdata(ROW_JOB, 2, "process").over(0.05),
            dataset_peers.tf_data(ROW_JOB).over(0.1),
            dataset_peers.spdl_arenas(ROW_JOB, 2).over(0.5),
            dataset_peers.grain(ROW_JOB).over(0.25),
            dataset_peers.grain(ROW_JOB, 2).over(0.05),
            dataset_peers.dali(ROW_JOB).over(0.2),
        ],
        batches=4000,
        warm_up=200,
        runs=2,
        shows_serial=True,
        targets=[faster(25, STOCK, LOADER), faster(25, STOCK, OURS)],
        is_genuine=datasets.matches_labels,
    ),
]
