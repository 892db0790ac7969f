"""The demo of `Loader`: the same shuffled batches, made in the usual ways and by Forebay."""

import contextlib
import multiprocessing
import signal
import statistics
import time
import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ... import Arrays, Loader
from .checking import Array, Batch, check_same_data

EPOCHS = 2  # timed, after one that is not
ROUNDS = 3
SAMPLES = 1024
BATCH_SIZE = 64
WORKERS = 2
STORED_SIDE, CROPPED_SIDE = 80, 64

Batches = Generator[Batch, None, None]
Order = list[Array]  # the indices of each batch, over all epochs

INTRODUCTION = """
2. fb.Loader: the same shuffled batches of {batch_size} images, made several ways

Nothing is simulated, and the step is a checksum that reads every byte.
Each figure is the median of {rounds} runs of {steps} steps, after an epoch to warm up.

                                                   ms a batch   against Forebay"""

CONCLUSION = """
Within each group, all loops saw the same data in the same order.
Forebay's workers copy each sample straight into a shared batch; the pool's stack
it, pickle it and send it down a pipe. (torch's DataLoader, not run here, shares
memory too.) The plain loops copy no more than Forebay does, so against them it
gains mainly by using other cores, and can lose if none is free."""


@dataclass(frozen=True)
class Crops:
    """A Python dataset. A sample's crop depends on its index alone, so all loops can agree."""

    images: Array
    labels: Array

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Array, np.int64]:
        margin = STORED_SIDE - CROPPED_SIDE
        top, left = divmod(index % margin**2, margin)
        crop = self.images[index, top : top + CROPPED_SIDE, left : left + CROPPED_SIDE]
        return crop.transpose(2, 0, 1).astype(np.float32, order="C") / 255, self.labels[index]


def run() -> None:
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (SAMPLES, STORED_SIDE, STORED_SIDE, 3), np.uint8)
    labels = random.integers(0, 10, SAMPLES)
    dataset = Crops(images, labels)
    # The other loops are handed Forebay's order, so they do not pay for shuffling.
    order: Order = list(_from_loader(np.arange(SAMPLES)))

    steps = EPOCHS * SAMPLES // BATCH_SIZE
    print(INTRODUCTION.format(batch_size=BATCH_SIZE, rounds=ROUNDS, steps=steps), flush=True)
    _compare(
        "A Python dataset: crop, transpose, scale to float",
        {
            "np.stack([dataset[i] ...]) in the loop": lambda: (_stack(dataset, i) for i in order),
            f"multiprocessing.Pool, {WORKERS} workers": lambda: _from_pool(dataset, order),
            f"fb.Loader(dataset), {WORKERS} workers": lambda: _from_loader(
                dataset, workers=WORKERS
            ),
        },
    )
    _compare(
        "Arrays in memory",
        {
            "x[ids], y[ids] in the loop": lambda: ((images[i], labels[i]) for i in order),
            "fb.Loader(fb.Arrays(x, y))": lambda: _from_loader(Arrays(images, labels)),
        },
    )
    print(CONCLUSION)


def _compare(title: str, loops: dict[str, Callable[[], Batches]]) -> None:
    """Times the loops in turn, and prints each against the last, which is Forebay's."""
    times: dict[str, list[float]] = {name: [] for name in loops}
    checksums = []
    for _ in range(ROUNDS):
        for name, start in loops.items():
            with contextlib.closing(start()) as batches:
                seconds, checksum = _consume(batches)
            times[name].append(seconds)
            checksums.append(checksum)
    check_same_data(title, checksums)
    medians = [statistics.median(each) for each in times.values()]
    print(title)
    for name, seconds in zip(loops, medians, strict=True):
        print(f"  {name:49}{seconds * 1e3:10.2f}{seconds / medians[-1]:17.1f}x", flush=True)


def _consume(batches: Batches) -> tuple[float, int]:
    """Seconds a batch after the first epoch, and a checksum of all epochs."""
    checksum, finished = 0, []
    for images, labels in batches:
        # A CRC of the pixels themselves would take longer than making the batch.
        sums = images.reshape(len(images), -1).view(np.uint64).sum(axis=1)
        checksum = zlib.crc32(sums.tobytes() + labels.tobytes(), checksum)
        finished.append(time.perf_counter())
    timed = finished[SAMPLES // BATCH_SIZE - 1 :]
    return (timed[-1] - timed[0]) / (len(timed) - 1), checksum


def _from_loader(
    dataset: object, workers: int | Literal["auto"] = "auto"
) -> Generator[Any, None, None]:
    """Its workers persist, as the pool's do."""
    with Loader(
        dataset, BATCH_SIZE, shuffle=True, workers=workers, persistent=True, device="cpu"
    ) as loader:
        for _ in range(1 + EPOCHS):
            yield from loader


def _stack(dataset: Crops, indices: Array) -> Batch:
    images, labels = zip(*(dataset[index] for index in indices.tolist()), strict=True)
    return np.stack(images), np.array(labels)


def _from_pool(dataset: Crops, order: Order) -> Batches:
    """The workers inherit the dataset, serve every epoch and read ahead, as Forebay's do."""
    with multiprocessing.get_context("fork").Pool(WORKERS, _start_worker, [dataset]) as pool:
        yield from pool.imap(_stack_in_worker, order)


_worker_dataset: Crops


def _start_worker(dataset: Crops) -> None:
    global _worker_dataset
    _worker_dataset = dataset
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C


def _stack_in_worker(indices: Array) -> Batch:
    return _stack(_worker_dataset, indices)
