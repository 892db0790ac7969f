"""Compares delivered leaves with what they should hold: at once, and some much later."""

import sys
import zlib
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_KEPT, MAX_KEPT_BYTES = 200, 48 << 20
STEPS_BEHIND = 6  # results are read late, so that the stand-in runs its work late


@dataclass
class Leaf:
    array: Any
    checksum: int
    size: int
    name: str
    stream: int | None  # that it is ready on, if it is on a GPU

    def check_on_host(self):
        found = zlib.crc32(np.ascontiguousarray(self.array))
        assert found == self.checksum, f"wrong bytes in {self.name}"


class Checker:
    def __init__(self):
        self.kept = []
        self.steps_may_be_dropped = False  # by a sticky fault
        self._steps = deque()

    def check(self, array, expected, name):
        """Returns the leaf, for `keep`."""
        found = tuple(array.shape), _dtype_name(array.dtype)
        assert found == (expected.shape, expected.dtype.name), f"{name} is {found}"
        stream = None
        if getattr(array, "is_cuda", False):
            stream = sys.modules["torch"].cuda.current_stream(array.device).cuda_stream
        checksum = zlib.crc32(np.ascontiguousarray(expected))
        leaf = Leaf(array, checksum, expected.nbytes, name, stream)
        self._read(leaf)
        return leaf

    def keep(self, leaf, rng):
        leaf.name += ", which was kept"
        self.kept.append(leaf)
        while len(self.kept) > MAX_KEPT or sum(each.size for each in self.kept) > MAX_KEPT_BYTES:
            self.release(1, rng)

    def release(self, count, rng):
        for _ in range(count):
            self._read(self.kept.pop(rng.randrange(len(self.kept))))

    def finish_steps(self, leave=0):
        while len(self._steps) > leave:
            ticket, checksum, name = self._steps.popleft()
            found = sys.modules["standin"].step_result(ticket)
            was_dropped = found == 0 and self.steps_may_be_dropped
            assert found == checksum or was_dropped, f"wrong bytes in {name}"

    def _read(self, leaf):
        if leaf.stream is None:
            leaf.check_on_host()
        elif leaf.size:
            ticket = sys.modules["standin"].step(leaf.stream, leaf.array.data_ptr(), leaf.size)
            self._steps.append((ticket, leaf.checksum, leaf.name))
            self.finish_steps(leave=STEPS_BEHIND)


def _dtype_name(dtype):
    return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")
