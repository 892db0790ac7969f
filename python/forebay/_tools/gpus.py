"""What the doctor, the demo and the benchmarks know of NVIDIA GPUs, without any framework."""

import functools
import math
from typing import Any

from .. import _native

_STANDIN = "Forebay stand-in"  # the name that the tests' simulated driver gives its devices
SIMULATED = "simulated driver: no time here is a GPU's"
MAX_LAUNCHES = 500  # a longer queue would make the host wait


@functools.cache
def visible() -> list[dict[str, Any]]:
    """Creates no context. Empty if the driver does not start."""
    try:
        return list(_native.describe_driver()["gpus"])
    except RuntimeError:
        return []


def are_simulated() -> bool:
    return any(gpu["name"] == _STANDIN for gpu in visible())


def describe(gpu: int) -> str:
    name: str = visible()[gpu]["name"]
    return f"{name} ({SIMULATED})" if are_simulated() else name


def sized(real: int, simulated: int) -> int:
    """The simulated driver only shows that the code runs, so it gets little work."""
    return simulated if are_simulated() else real


@functools.cache
def rig(gpu: int) -> _native.Rig:
    """One launch of its step should take a GPU a few tenths of a millisecond."""
    return _native.Rig(gpu, sized(4 << 20, 16))


def launches_for(rig: _native.Rig, seconds: float) -> int:
    """How many launches make a step that lasts about that long."""
    return min(sized(MAX_LAUNCHES, 2), math.ceil(seconds * 10 / rig.time_step(10)))
