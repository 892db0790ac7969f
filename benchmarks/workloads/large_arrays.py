"""prefetch over a generator of 80 MB arrays"""

import time
from collections.abc import Iterator

import numpy as np

from .. import limits, peers
from ..model import FOREBAY, MB, Case, Contender, Inputs, Target, memory_within, within

SHAPE = (2000, 10000)
BATCH_BYTES = 4 * SHAPE[0] * SHAPE[1]
DEPTH = 2  # what depth="auto" chooses for batches of this size
STEP_S = 0.030


def make_inputs() -> Inputs:
    random = np.random.default_rng(0)
    return [random.random(SHAPE, np.float32) for _ in range(4)]


def memcpy(inputs: Inputs, count: int) -> Iterator[Inputs]:
    return limits.parallel_copies([array] for array in peers.in_turn(inputs, count))


MEMORY = memory_within("depth + 2 batches + 50 MB", (DEPTH + 2) * BATCH_BYTES + 50 * MB)
WAITING = Target(
    "time spent waiting", lambda r: 100 * r[FOREBAY].median(lambda t: t.wait_fraction), 2, "%"
)
INLINE = Contender("np.copy", peers.copied)
THREAD = peers.bare_thread(peers.copied, DEPTH, "thread + np.copy")

CASES = [
    Case(
        "float32 [2000, 10000], taken as fast as they come",
        make_inputs,
        [
            INLINE,
            Contender(limits.MEMCPY, memcpy),
            peers.forebay(peers.in_turn),
            THREAD,
            peers.data_loader(peers.in_turn, DEPTH, workers=1),
            peers.tf_data(peers.in_turn, DEPTH),
            peers.torchdata(peers.copied, DEPTH, "torchdata + np.copy"),
            peers.spdl(peers.copied, DEPTH, "SPDL + np.copy"),
            peers.grain(np.copy, DEPTH, threads=DEPTH, name="Grain + np.copy"),
            peers.forebay(peers.in_turn, "Forebay with borrow=True", borrow=True),
            peers.bare_thread(peers.in_turn, DEPTH),
        ],
        batches=40,
        targets=[within(1.2, limits.MEMCPY), MEMORY],
    ),
    Case(
        "the same, with a simulated step that sleeps for 30 ms",
        make_inputs,
        [INLINE, peers.forebay(peers.in_turn), THREAD],
        batches=40,
        step=lambda _batch: time.sleep(STEP_S),
        targets=[WAITING, MEMORY],
    ),
]
