"""prefetch over a generator of 80 MB arrays"""

import time
from dataclasses import replace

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
            limits.memcpy(lambda *given: zip(peers.in_turn(*given))),
            peers.forebay(peers.in_turn),
            THREAD,
            peers.data_loader(peers.in_turn, DEPTH, workers=1).over(0.25),
            peers.tf_data(peers.in_turn, DEPTH),
            peers.torchdata(peers.copied, DEPTH, "torchdata + np.copy"),
            peers.spdl(peers.copied, DEPTH, "SPDL + np.copy"),
            peers.spdl_arena(peers.in_turn, DEPTH),
            peers.dali(peers.in_turn, DEPTH).over(0.5),
            peers.grain(np.copy, DEPTH, threads=DEPTH, name="Grain + np.copy"),
            peers.forebay(peers.in_turn, "Forebay with borrow=True", borrow=True),
            replace(peers.bare_thread(peers.in_turn, DEPTH), is_limit=True),
        ],
        batches=40,
        targets=[within(1.2, limits.MEMCPY), MEMORY],
    ),
    Case(
        "the same, with a simulated step that sleeps for 30 ms",
        make_inputs,
        [INLINE, peers.forebay(peers.in_turn), THREAD],
        batches=20,
        step=lambda _batch: time.sleep(STEP_S),
        targets=[WAITING, MEMORY],
    ),
]
