"""The demo of uploads: the same loop on a GPU, fed by plain copies and by Forebay."""

import statistics

import numpy as np
from numpy.typing import NDArray

from .. import gpus
from .checking import DifferentDataError

GPU = 0
BATCH_SIZE = 64
STEP_SECONDS = (0.001, 0.003, 0.01)
WARM_UP = 10
STEPS = 50
ROUNDS = 3
BATCHES = 5  # distinct ones, which the loop takes in turn
CHECKED = 8  # the last batches of a run, which the GPU must have room for

INTRODUCTION = """
3. Uploads: one loop on the GPU, run two ways

    plain      copies each batch on the step's stream and waits, as x.to("cuda") does
    Forebay    stages it in pinned memory, and uploads it while earlier steps run

A batch is float32 {shape}, {megabytes:.1f} MB. The step reads all of it, then runs
kernels in place of a model. The loop is in C++, over the pipeline that fb.prefetch uses."""

HEADER = """\
Each figure is the median of {rounds} runs of {steps} steps, after {warm_up} to warm up.

                  ms a step                  waiting for data
  step alone     plain   Forebay     gain      plain   Forebay"""

CONCLUSION = """
The last {checked} batches of every run were read back from the GPU, and were right, byte for byte.
Forebay can win back the time of the upload, and no more, so a longer step gains less.
`forebay bench gpu-uploads` compares it with a hand-written side stream too, under torch."""


def run() -> None:
    side = gpus.sized(224, 16)
    images = np.random.default_rng(0).random((BATCHES, BATCH_SIZE, 3, side, side), np.float32)
    batches = images.reshape(BATCHES, -1).view(np.uint8)
    shape, megabytes = list(images[0].shape), images[0].nbytes / 1e6
    print(INTRODUCTION.format(shape=shape, megabytes=megabytes), flush=True)

    rig, simulated = gpus.rig(GPU), gpus.are_simulated()
    if rig.kernel_refusal:
        print("This driver refuses Forebay's kernel, so copies on the GPU take its place.")
    if simulated:
        print("The driver is simulated, so the loops run but no times are shown.")
    else:
        print(HEADER.format(rounds=ROUNDS, steps=STEPS, warm_up=WARM_UP))
    for seconds in STEP_SECONDS:
        launches = gpus.launches_for(rig, seconds)
        rounds = [_time_round(batches, launches) for _ in range(gpus.sized(ROUNDS, 1))]
        if not simulated:
            _print_row(*map(statistics.median, zip(*rounds, strict=True)))
    print(CONCLUSION.format(checked=CHECKED))


def _time_round(batches: NDArray[np.uint8], launches: int) -> tuple[float, float, float]:
    """The seconds of a step: alone, in the plain loop, and in Forebay's."""
    alone = gpus.rig(GPU).time_step(launches * STEPS) / STEPS
    return alone, _time_loop(batches, launches, False), _time_loop(batches, launches, True)


def _time_loop(batches: NDArray[np.uint8], launches: int, prefetch: bool) -> float:
    seen = np.empty((CHECKED, batches.shape[1]), np.uint8)
    seconds = gpus.rig(GPU).time_loop(batches, seen, prefetch, WARM_UP, STEPS, launches)
    for step in range(WARM_UP + STEPS)[-CHECKED:]:
        if not np.array_equal(seen[step % CHECKED], batches[step % BATCHES]):
            raise DifferentDataError(
                f"Uploads: step {step} of {'Forebay' if prefetch else 'the plain loop'} read "
                "different data than was sent. Report this, with `forebay doctor --check --json`."
            )
    return seconds


def _print_row(alone: float, plain: float, ahead: float) -> None:
    times = "".join(f"{each * 1e3:10.2f}" for each in (alone, plain, ahead))
    idle = "".join(f"{max(0, 1 - alone / each):10.0%}" for each in (plain, ahead))
    print(f"  {times}{plain / ahead:8.2f}x {idle}", flush=True)
