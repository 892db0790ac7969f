"""prefetch beside a step that keeps taking the GIL"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from .. import peers
from ..model import Array, Case, Contender, Inputs, Target, within

INLINE = "inline"


def make_inputs(size: int) -> Inputs:
    return list(np.random.default_rng(0).random((4, size)))


def transformed(calls: int, inputs: Inputs, count: int) -> Iterator[Array]:
    """NumPy releases the GIL in each call, as it does for any array of over 500 elements."""
    for array in peers.in_turn(inputs, count):
        values = array.copy()
        for _ in range(calls):
            np.sqrt(values, out=values)
            np.add(values, array, out=values)
        yield values[:512]


def step(batch: Array) -> None:
    import torch

    values = torch.as_tensor(batch[:16])
    for _ in range(500):
        values = values + 1


def case(pairs: int, size: int, target: Target) -> Case:
    source = partial(transformed, pairs)
    contenders = [Contender(INLINE, source), peers.forebay(source), peers.bare_thread(source, 2)]
    in_a_worker = [peers.data_loader(source, 2, 1, drop_in) for drop_in in (True, False)]
    contenders += [each.over(0.5) for each in (*in_a_worker, peers.spdl_arena(source, 2))]
    return Case(
        f"500 tiny torch operations, fed by {2 * pairs} NumPy calls on {size} elements",
        partial(make_inputs, size),
        [replace(contender, needs=("torch", *contender.needs)) for contender in contenders],
        batches=300,
        warm_up=0,  # the steps that prefetch takes to choose its mode count against it
        step=step,
        is_paired=True,
        runs=2,
        targets=[target],
    )


CASES = [case(600, 1024, within(1.15, INLINE)), case(4, 250_000, within(1.15, peers.BARE_THREAD))]
