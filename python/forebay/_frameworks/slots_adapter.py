"""Forebay's own device memory as a carrier, for JAX and TensorFlow to copy from.

Neither lets others write its arrays. This way in rests on their internals, so it is used only with
FOREBAY_SLOT_HANDOVER=1, which `forebay doctor --check` tries out.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import _native
from .base import Array, Device, DType, Framework, Shape
from .numpy_adapter import NUMPY
from .transfer_thread import TransferThread

SLOT_SWITCH = "FOREBAY_SLOT_HANDOVER"

_CODES = {"int": 0, "uint": 1, "float": 2, "complex": 5}
_BITS = {
    "int": (8, 16, 32, 64),
    "uint": (8, 16, 32, 64),
    "float": (16, 32, 64),
    "complex": (64, 128),
}
DLPACK_DTYPES = {"bfloat16": (4, 16), "bool": (6, 8)} | {
    f"{kind}{bits}": (code, bits) for kind, code in _CODES.items() for bits in _BITS[kind]
}


def uses_slots() -> bool:
    return os.environ.get(SLOT_SWITCH, "0") not in ("", "0")


class Landed(NamedTuple):
    room: _native.Room
    shape: tuple[int, ...]
    dtype: DType

    def export(self) -> _native.Export:
        return _native.Export(self.room, self.shape, DLPACK_DTYPES[self.dtype.name])


class Slots(Framework):
    NAME = "slots"

    def dtype_named(self, name: str) -> DType:
        return NUMPY.dtype_named(name)

    @staticmethod
    @functools.cache
    def current_stream(gpu: int) -> int:
        """It only ever waits for uploads, so no consumer holds another up."""
        return _native.new_stream("hand-over", gpu)

    def empty(
        self, shape: Shape, dtype: DType, gpu: int | None, channels_last: bool
    ) -> tuple[Array, int]:
        assert gpu is not None
        size = math.prod(shape) * dtype.itemsize
        if size == 0:  # there is nothing to export, so the framework's own transfer makes it
            return NUMPY.empty(shape, dtype, None, False)[0], 0
        room = _native.Room("hand-over", gpu, size, self.current_stream(gpu))
        return Landed(room, tuple(shape), dtype), room.address


SLOTS = Slots()


def send(
    sender: Framework, arrays: Sequence[Landed], device: Device, transfers: TransferThread
) -> Callable[[], Sequence[Array]]:
    """Has the framework copy the arrays, and keeps their memory until it has."""
    transfers.await_fences()
    exports = [array.export() for array in arrays]

    def copy() -> list[Array]:
        try:
            copies, fence = sender.copy_from_slots(exports, device)
        except BaseException:
            transfers.hold(exports, None)
            raise
        transfers.hold(exports, fence)
        if transfers.settles:
            fence()
        return copies

    if sender.NAME == "tensorflow":  # whose import waits on the host
        return transfers.start(copy)
    copies = copy()
    return lambda: copies
