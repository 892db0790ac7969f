"""random rows of a large table, gathered on the host"""

from functools import partial

import numpy as np

from .. import tables
from ..model import FOREBAY, Case, Inputs, faster, within
from ..tables import Gather, gathering

ALLOCATING = "A new array"
REUSING = "out="


def torch_indexing(inputs: Inputs) -> Gather:
    import torch

    table = torch.from_numpy(inputs[0])
    return lambda ids: table[torch.from_numpy(ids)]


def index_select(reuses: bool, inputs: Inputs) -> Gather:
    import torch

    table = torch.from_numpy(inputs[0])
    out = torch.from_numpy(inputs[0][inputs[1]]) if reuses else None  # NumPy's is on huge pages
    return lambda ids: torch.index_select(table, 0, torch.from_numpy(ids), out=out)


def take(reuses: bool, inputs: Inputs) -> Gather:
    """Unless it may skip checking the ids, `np.take` goes through a buffer to reach `out`."""
    out = inputs[0][inputs[1]] if reuses else None
    return lambda ids: np.take(inputs[0], ids, 0, out, "clip")


CONTENDERS = [
    gathering(f"{ALLOCATING}, np.take", partial(take, False)),
    tables.forebay(FOREBAY, device="cpu"),
    gathering(f"{ALLOCATING}, torch's x[ids]", torch_indexing, needs=("torch",), share=0.25),
    gathering(
        f"{ALLOCATING}, index_select", partial(index_select, False), needs=("torch",), share=0.25
    ),
    gathering(f"{REUSING}, np.take", partial(take, True)),
    gathering(f"{REUSING}, index_select", partial(index_select, True), needs=("torch",)),
]


def case(rows: int, width: int, count: int, gain: float) -> Case:
    rows = tables.rows_that_fit(rows, width, len(CONTENDERS))
    return Case(
        f"{count:,} rows of float32 [{rows}, {width}]",
        partial(tables.make_inputs, rows, width, count),
        CONTENDERS,
        batches=8,
        warm_up=2,
        targets=[faster(gain, ALLOCATING), within(1, REUSING)],
    )


CASES = [
    case(2_449_029, 100, 200_000, 3),
    case(500_000, 1024, 50_000, 2.5),
    case(10_000_000, 16, 500_000, 1.3),
]
