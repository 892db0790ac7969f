"""whole training loops in torch: one that is bound by its input, and one by compute"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from types import ModuleType
from typing import Any

import numpy as np

from .. import dataset_peers, datasets
from ..dataset_peers import Batches, Job
from ..datasets import DATA_LOADER, STATEFUL
from ..model import (
    CHECKED_BATCHES,
    DROP_IN,
    Array,
    Batch,
    Case,
    Contender,
    Inputs,
    Tensor,
    cpus,
    faster,
    within,
)

CACHED = "cached batches"
CLASSES, SIDE, MARGIN = 10, 32, 8
RATE = 0.01
MEAN, DEVIATION = np.array([[125, 123, 114], [63, 62, 67]], np.float32).reshape(2, 3, 1, 1)


def make_inputs() -> Inputs:
    """An image's brightness tells its label, so there is something to learn."""
    random = np.random.default_rng(0)
    labels = random.integers(0, CLASSES, 10_000)
    noise = random.integers(0, 128, (len(labels), 3, SIDE + MARGIN, SIDE + MARGIN), np.uint8)
    return [noise + (12 * labels).astype(np.uint8)[:, None, None, None], labels]


class Augmented:
    """Crop, flip, jitter, normalise and cut out. The index decides how, so all loaders agree."""

    def __init__(self, inputs: Inputs) -> None:
        self.images, self.labels = inputs

    def __len__(self) -> int:
        return 50_000

    def __getitem__(self, index: int) -> tuple[Array, int]:
        row, top, left = index * 7919 % len(self.images), index % MARGIN, index // 3 % MARGIN
        crop = self.images[row, :, top : top + SIDE, left : left + SIDE]
        flipped = crop[..., ::-1] if index % 2 else crop
        jittered = np.clip(flipped * np.float32(0.9 + index % 21 / 100), 0, 255)
        image = (jittered - MEAN) / DEVIATION
        image[:, 3 * left : 3 * left + MARGIN, 3 * top : 3 * top + MARGIN] = 0
        return image, int(self.labels[row])


def perceptron(nn: ModuleType) -> Any:
    layers = [nn.Linear(3 * SIDE * SIDE, 16), nn.ReLU(), nn.Linear(16, CLASSES)]
    return nn.Sequential(nn.Flatten(), *layers)


def convolutional(nn: ModuleType) -> Any:
    layers = []
    for given, made in ((3, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(given, made, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * (SIDE // 8) ** 2, CLASSES))


def training(make_model: Callable[[ModuleType], Any], threads: int, loader: Contender) -> Contender:
    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        import torch

        def as_tensor(leaf: Tensor) -> Tensor:
            if isinstance(leaf, np.ndarray):
                return torch.from_numpy(leaf)
            return leaf if torch.is_tensor(leaf) else torch.utils.dlpack.from_dlpack(leaf)

        torch.set_num_threads(threads)
        torch.default_generator.manual_seed(0)
        model = make_model(torch.nn)
        weights = list(model.parameters())
        for batch in loader.deliver(inputs, count):
            images, labels = map(as_tensor, batch)
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            for weight, slope in zip(weights, torch.autograd.grad(loss, weights), strict=True):
                weight.data.sub_(slope, alpha=RATE)
            yield images, labels, {"loss": loss.item()}

    return replace(loader, deliver=deliver, needs=("torch", *loader.needs))


def cached(job: Job, inputs: Inputs, count: int) -> Iterator[Batch]:
    return islice(cycle(list(map(Batches(job, inputs), range(CHECKED_BATCHES)))), count)


def contenders(
    make_model: Callable[[ModuleType], Any], batch_size: int, is_input_bound: bool
) -> list[Contender]:
    job = Job(Augmented, batch_size, shuffle=False)
    loader = partial(datasets.data_loader, Augmented, batch_size, shuffle=False)
    loaders = [
        loader(0),
        datasets.forebay(Augmented, batch_size, shuffle=False, workers=2),
        loader(2, name=DROP_IN),
        Contender(CACHED, partial(cached, job), is_limit=True),
        loader(2),
        loader(2, name=STATEFUL),
        dataset_peers.torchdata(job, 1),
        dataset_peers.spdl_arenas(job, 2),
        dataset_peers.grain(job, threads=1),
        dataset_peers.dali(job),
        dataset_peers.tf_data(job),
    ]
    if is_input_bound:
        loaders += [dataset_peers.grain(job, 2), dataset_peers.dali(job, 2)]
    threads = max(cpus() // 2, 1) if is_input_bound else cpus()
    return [training(make_model, threads, each) for each in loaders]


CASES = [
    Case(
        "bound by input: a perceptron on half the CPUs, 256 augmented images of 32 x 32",
        make_inputs,
        contenders(perceptron, 256, is_input_bound=True),
        batches=40,
        warm_up=10,
        targets=[faster(1, DATA_LOADER), faster(1, DATA_LOADER, DROP_IN)],
    ),
    Case(
        "bound by compute: a convolutional network on all CPUs, 32 of the same",
        make_inputs,
        contenders(convolutional, 32, is_input_bound=False),
        batches=16,  # some loaders make up to 8 at a time, which a shorter turn could miss
        warm_up=1,
        is_paired=True,
        turns=4,
        targets=[within(1.05, DATA_LOADER), within(1.05, DATA_LOADER, DROP_IN)],
    ),
]
