"""The demo of `prefetch`: the same training loop with and without it."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ... import prefetch
from .checking import Array, Batch, check_same_data

STEPS = 15
ROUNDS = 3
SLEEP_S = 0.012
IMAGES_SHAPE = (16, 3, 64, 64)


INTRODUCTION = """
1. fb.prefetch: one training loop, run two ways

    plain      for x, y in batches():              step(x, y)
    Forebay    for x, y in fb.prefetch(batches()): step(x, y)

Each figure is from the median of {rounds} runs of {steps} steps.

                             ms a step                 waiting for data
                          plain   Forebay     gain      plain   Forebay"""

CONCLUSION = """
Both loops saw the same data, byte for byte.
Forebay makes the next batch during the step, so it can win back the time that a
loop spends waiting, and no more. The compute-bound loop does not wait, so it has
nothing to gain: a gain shown there is timing noise."""


@dataclass(frozen=True)
class Scenario:
    name: str
    explanation: str
    load: Callable[[Array], Array]
    step: Callable[[Array], object]


@dataclass(frozen=True)
class Run:
    seconds: float
    waiting_s: float
    checksum: int


def _read_slowly(images: Array) -> Array:
    time.sleep(SLEEP_S)
    return images


def _augment(images: Array) -> Array:
    noise = np.random.default_rng(int(images[0, 0, 0, 0])).normal(0, 0.05, images.shape)
    augmented: Array = (images[..., ::-1] / 255) ** 2.2 + noise
    return augmented.astype(np.float16)


def _wait_for_accelerator(_images: Array) -> None:
    time.sleep(SLEEP_S)


def _compute(images: Array) -> None:
    activations = images / 255
    for _ in range(4):
        np.tanh(activations, out=activations)


_SLEEP = f"a {SLEEP_S * 1e3:.0f} ms sleep"
SCENARIOS = (
    Scenario(
        "Slow storage",
        f"simulated read ({_SLEEP}), simulated step ({_SLEEP})",
        _read_slowly,
        _wait_for_accelerator,
    ),
    Scenario(
        "Augmentation",
        f"real flip, gamma and noise in NumPy, simulated step ({_SLEEP})",
        _augment,
        _wait_for_accelerator,
    ),
    Scenario(
        "Compute-bound",
        "batches already in memory, real arithmetic as the step",
        lambda images: images,
        _compute,
    ),
)


def run() -> None:
    random = np.random.default_rng(0)
    dataset = [
        (random.integers(0, 256, IMAGES_SHAPE, np.uint8), random.integers(0, 10, IMAGES_SHAPE[0]))
        for _ in range(STEPS)
    ]
    print(INTRODUCTION.format(rounds=ROUNDS, steps=STEPS), flush=True)
    for scenario in SCENARIOS:
        plain, ahead = [], []
        for _ in range(ROUNDS):
            plain.append(_train(scenario, _batches(scenario, dataset)))
            with prefetch(_batches(scenario, dataset), "cpu") as batches:
                ahead.append(_train(scenario, batches))
        check_same_data(scenario.name, (each.checksum for each in plain + ahead))
        _print_row(scenario.name, _median(plain), _median(ahead))
    print()
    for scenario in SCENARIOS:
        print(f"{scenario.name + ':':15}{scenario.explanation}")
    print(CONCLUSION)


def _batches(scenario: Scenario, dataset: list[Batch]) -> Iterator[Batch]:
    for images, labels in dataset:
        yield scenario.load(images), labels


def _train(scenario: Scenario, batches: Iterable[Batch]) -> Run:
    """The checksum counts as part of the step: stopping the clock for it would favour Forebay."""
    checksum, busy_s = 0, 0.0
    start = time.perf_counter()
    for images, labels in batches:
        arrived = time.perf_counter()
        checksum = zlib.crc32(labels.tobytes(), zlib.crc32(images.tobytes(), checksum))
        scenario.step(images)
        busy_s += time.perf_counter() - arrived
    seconds = time.perf_counter() - start
    return Run(seconds, seconds - busy_s, checksum)


def _median(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda each: each.seconds)[len(runs) // 2]


def _print_row(name: str, plain: Run, ahead: Run) -> None:
    times = "".join(f"{each.seconds / STEPS * 1e3:10.1f}" for each in (plain, ahead))
    waits = "".join(f"{each.waiting_s / each.seconds:10.0%}" for each in (plain, ahead))
    print(f"{name:21}{times}{plain.seconds / ahead.seconds:8.2f}x {waits}", flush=True)
