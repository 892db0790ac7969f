"""random rows of a host table, brought to a GPU (needs a GPU and torch)"""

from forebay._tools import gpus

from .. import gpu, tables
from ..model import Array, Case, Inputs, Tensor, faster
from ..tables import Gather, gathering

DIRECT = "Forebay, direct"
ROWS, WIDTH, COUNT = 2_000_000, 128, 200_000


def make_inputs() -> Inputs:
    return tables.make_inputs(gpus.sized(ROWS, 500), WIDTH, gpus.sized(COUNT, 40))


def gathered_beforehand(inputs: Inputs) -> list[Inputs]:
    return [[inputs[0][ids]] for ids in inputs[1:]]


def by_hand(inputs: Inputs) -> Gather:
    import torch

    table = torch.from_numpy(inputs[0])
    pinned = torch.empty(len(inputs[1]), WIDTH, pin_memory=True)
    on_gpu = torch.empty(pinned.shape, device="cuda")

    def gather(ids: Array) -> Tensor:
        return on_gpu.copy_(torch.index_select(table, 0, torch.from_numpy(ids), out=pinned))

    return gather


CASES = [
    Case(
        f"{COUNT:,} rows of float32 [{ROWS}, {WIDTH}]",
        make_inputs,
        [
            gpu.bare_copy(gathered_beforehand),
            gathering("index_select into pinned memory", by_hand, needs=("torch",)),
            tables.forebay("Forebay, staged", device="cuda", framework="torch", method="staged"),
            tables.forebay(DIRECT, device="cuda", framework="torch", method="direct"),
        ],
        batches=40,
        targets=[faster(0.6, gpu.BARE_COPY, DIRECT)],
        on_gpu=True,
    )
]
