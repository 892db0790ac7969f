"""the torch drop-in where it has least to gain, so must not lose"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .. import datasets
from ..datasets import DATA_LOADER
from ..model import DROP_IN, Array, Batch, Case, Inputs, Sample, within


class Made:
    def __init__(self, length: int, make: Callable[[Array, int], Sample], inputs: Inputs) -> None:
        self.length, self.make, self.rows = length, make, inputs[0]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Sample:
        return self.make(self.rows[index % len(self.rows)], index)


def make_inputs() -> Inputs:
    return [np.random.default_rng(0).random((1000, 16), np.float32)]


def pair(row: Array, index: int) -> Sample:
    return row, index


def slow(row: Array, index: int) -> Sample:
    sum(range(20_000))
    return row, index


def described(row: Array, index: int) -> Sample:
    return row, index, {"name": f"{index}.jpg", "size": (3, 4)}


def own_collate(samples: list[Sample]) -> Batch:
    import torch

    rows, indices = zip(*samples, strict=True)
    return torch.from_numpy(np.stack(rows)), torch.tensor(indices)


def case(
    title: str,
    make: Callable[[Array, int], Sample],
    batches: int,
    *,
    batch_size: int = 8,
    workers: int = 0,
    length: int = 100_000,
    **options: Any,
) -> Case:
    dataset = partial(Made, length, make)
    return Case(
        f"{title}, {workers} workers",
        make_inputs,
        [
            datasets.data_loader(dataset, batch_size, workers, False, name=name, **options)
            for name in (DATA_LOADER, DROP_IN)
        ],
        batches=batches,
        warm_up=10,
        is_paired=True,
        runs=6,
        targets=[within(1.05, DATA_LOADER, DROP_IN)],
        is_genuine=lambda inputs, batch: datasets.matches_labels(inputs, batch[:2]),
    )


CASES = [
    case("a slow __getitem__", slow, 20),
    case("a slow __getitem__", slow, 50, workers=2),
    case("batches of one sample", pair, 1000, batch_size=1),
    case("samples with strings and nested parts", described, 300),
    case("a collate_fn", pair, 500, collate_fn=own_collate),
    case("epochs of four batches", pair, 400, length=32),
    case("epochs of four batches", pair, 12, workers=2, length=32),
]
