"""readback from a GPU: a loss each step, and 10 GB at once (needs a GPU and torch)"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import forebay as fb
from forebay import _native
from forebay._tools import gpus

from .. import gpu
from ..model import FOREBAY, Batch, Case, Contender, Inputs, Target, Tensor, faster
from .scalar_readback import make_inputs as make_losses

NO_LOGGING = "no logging"
LAUNCHES = 4
LARGEST = 10**10
TILE_BYTES = 10**7
SAMPLE_STEP = 1_000_003  # a prime, so the bytes that are compared lie all over the tile


def logging_with(name: str, log: Callable[[Tensor], object]) -> Contender:
    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        yield from map(log, _losses(inputs, count))
        fb.flush()

    return gpu.contender(name, deliver)


def _losses(inputs: Inputs, count: int) -> Iterator[Batch]:
    [on_gpu] = gpu.as_tensors([inputs], lambda tensor: tensor.cuda())
    return gpu.in_turn(on_gpu, count)


def by_events(inputs: Inputs, count: int) -> Iterator[Batch]:
    """A pinned copy on the loop's own stream, which is read once its event has passed."""
    import torch

    pending: deque[Batch] = deque()
    for loss in _losses(inputs, count):
        copy = loss.to("cpu", non_blocking=True)
        pending.append(_Arriving(copy, torch.cuda.current_stream().record_event()))
        yield pending[-1]
        while pending and pending[0].event.query():
            pending.popleft()


class _Arriving:
    def __init__(self, tensor: Tensor, event: Any) -> None:
        self.tensor, self.event = tensor, event

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        self.event.synchronize()
        return self.tensor.numpy()


def make_tile() -> Inputs:
    return [np.random.default_rng(0).integers(0, 256, gpus.sized(TILE_BYTES, 10**5), np.uint8)]


def reading_with(name: str, reader: Callable[[Tensor], Callable[[], Batch]]) -> Contender:
    """Each gives its memory back after a run, since the others' processes need as much."""

    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        import torch

        room = min(
            LARGEST, gpus.visible()[0]["memory_bytes"] // 4, _native.resource_limits()[1] // 8
        )
        tile = torch.from_numpy(inputs[0]).cuda()
        tiles = gpus.sized(room // TILE_BYTES, 30)
        tensor = torch.empty(tiles * len(tile), dtype=torch.uint8, device="cuda")
        for start in range(0, len(tensor), len(tile)):
            tensor[start : start + len(tile)].copy_(tile)
        read = reader(tensor)
        for _ in range(count):
            yield read().numpy()[::SAMPLE_STEP].copy()
        del tensor, read
        torch.cuda.empty_cache()

    return gpu.contender(name, deliver)


def into_pinned(tensor: Tensor) -> Callable[[], Batch]:
    import torch

    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return lambda: pinned.copy_(tensor)


def keeping_results(tensor: Tensor) -> Callable[[], Batch]:
    kept = []

    def read() -> Tensor:
        kept.append(fb.readback(tensor).result())
        return kept[-1]

    return read


LOGGERS = [
    logging_with(NO_LOGGING, lambda loss: loss),
    logging_with(".cpu()", lambda loss: loss.cpu()),
    gpu.contender(gpu.EXPERT, by_events),
    logging_with(FOREBAY, lambda loss: fb.readback(loss)),
]
ADDED = Target(
    "time added to a step", lambda r: (r[FOREBAY].seconds - r[NO_LOGGING].seconds) * 1e6, 30, " us"
)

CASES = [
    Case(
        "a float32 scalar, with nothing else to do",
        make_losses,
        LOGGERS,
        batches=10_000,
        warm_up=200,
        targets=[ADDED],
        on_gpu=True,
    ),
    Case(
        "the same before each step",
        make_losses,
        [gpu.stepping(each, LAUNCHES) for each in LOGGERS],
        batches=500,
        warm_up=20,
        targets=[ADDED],
        on_gpu=True,
    ),
    Case(
        "10 GB, or at most a quarter of the GPU's memory and an eighth of the host's",
        make_tile,
        [
            reading_with(gpu.BARE_COPY, into_pinned),
            reading_with(".cpu()", lambda tensor: tensor.cpu),
            reading_with(FOREBAY, lambda tensor: lambda: fb.readback(tensor).result()),
            reading_with("Forebay into fresh memory", keeping_results),
        ],
        batches=1,
        warm_up=1,
        targets=[faster(0.8, gpu.BARE_COPY)],
        on_gpu=True,
        is_huge=True,
    ),
]
