"""prefetch over transposed, reversed and byte-swapped arrays"""

from collections.abc import Callable, Iterator

import numpy as np

from .. import peers
from ..model import Array, Case, Contender, Inputs


def into_new_arrays(inputs: Inputs, count: int) -> Iterator[Array]:
    for view in peers.in_turn(inputs, count):
        yield np.ascontiguousarray(view, view.dtype.newbyteorder("="))


def into_one_array(inputs: Inputs, count: int) -> Iterator[Array]:
    reused = np.empty(inputs[0].shape, inputs[0].dtype.newbyteorder("="))
    for view in peers.in_turn(inputs, count):
        np.copyto(reused, view)
        yield reused


def case(title: str, dtype: str, shape: tuple[int, ...], view: Callable[[Array], Array]) -> Case:
    def make_inputs() -> Inputs:
        random = np.random.default_rng(0)
        return [view(random.integers(0, 256, shape, np.uint8).astype(dtype)) for _ in range(4)]

    return Case(
        f"{np.dtype(dtype).name} {list(shape)}, {title}",
        make_inputs,
        [
            Contender("np.ascontiguousarray", into_new_arrays),
            Contender("np.copyto a reused array", into_one_array),
            peers.forebay(peers.in_turn),
        ],
        batches=40,
    )


CASES = [
    case("transposed", "f4", (2000, 2000), np.transpose),
    case("HWC to CHW", "u1", (64, 224, 224, 3), lambda x: x.transpose(0, 3, 1, 2)),
    case("CHW to HWC", "u1", (64, 3, 224, 224), lambda x: x.transpose(0, 2, 3, 1)),
    case("last axis reversed", "f4", (2000, 2000), lambda x: x[:, ::-1]),
    case("big-endian", ">f4", (2000, 2000), lambda x: x),
]
