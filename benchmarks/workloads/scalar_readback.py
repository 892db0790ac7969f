"""what a readback of one number costs the loop, on the host"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

import forebay as fb

from .. import peers
from ..model import FOREBAY, Array, Batch, Case, Contender, Inputs, Target

WITH_CALLBACK = "Forebay with then()"


def make_inputs() -> Inputs:
    return [np.array(value) for value in np.random.default_rng(0).random(64, np.float32)]


def logging_with(name: str, log: Callable[[Array], object]) -> Contender:
    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        for loss in peers.in_turn(inputs, count):
            yield log(loss)
        fb.flush()

    return Contender(name, deliver)


def through_a_pool(inputs: Inputs, count: int) -> Iterator[Batch]:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        for loss in peers.copied(inputs, count):
            pool.submit(float, loss)
            yield loss


def read_and_log(loss: Array) -> object:
    future = fb.readback(loss)
    future.then(float)
    return future


CASES = [
    Case(
        "a float32 scalar",
        make_inputs,
        [
            replace(logging_with("copy()", np.ndarray.copy), is_limit=True),
            Contender("copy() and a ThreadPoolExecutor", through_a_pool),
            logging_with(FOREBAY, lambda loss: fb.readback(loss)),
            logging_with(WITH_CALLBACK, read_and_log),
        ],
        batches=20_000,
        warm_up=100,
        targets=[Target("time for each call", lambda r: r[FOREBAY].seconds * 1e6, 30, " us")],
    )
]
