"""What the doctor and the benchmarks know of NVIDIA GPUs, with no framework in between."""

import functools
from typing import Any

from . import _native

_STANDIN = "Forebay stand-in"  # the name that the tests' simulated driver gives its devices
SIMULATED = "simulated driver: no time here is a GPU's"


@functools.cache
def visible() -> list[dict[str, Any]]:
    """Creates no context. Empty if the driver does not start."""
    try:
        return list(_native.describe_driver()["gpus"])
    except RuntimeError:
        return []


def are_simulated() -> bool:
    return any(gpu["name"] == _STANDIN for gpu in visible())


def sized(real: int, simulated: int) -> int:
    """The simulated driver only shows that the code runs, so it gets little work."""
    return simulated if are_simulated() else real


@functools.cache
def rig(gpu: int) -> _native.Rig:
    """One launch of its step should take a GPU a few tenths of a millisecond."""
    return _native.Rig(gpu, sized(4 << 20, 16))
