"""The order of a loader's samples, its share of them, and saved positions in it."""

import operator
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import _native
from .._frameworks import jax_has_started

OPERATION = "Loader"
STATE_VERSION = 1
MOST_SAMPLES = 2**62
MOST_RANKS = 2**31


class Position(NamedTuple):
    epoch: int
    offset: int  # how much of the epoch's order all ranks together have had


class Order(NamedTuple):
    length: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int
    world_size: int
    equal_shards: bool

    def schedule(self, start: Position) -> _native.Schedule:
        native = self._replace(
            batch_size=min(self.batch_size, self.length + 1), seed=self.seed % 2**64
        )
        return _native.Schedule(*native, *start)

    def batches(self, start: Position) -> int:
        """How many this rank gets from there to the epoch's end."""
        return self.schedule(start).start_of(start.epoch + 1)


def whole_number(name: str, value: Any, least: int, most: int, operation: str = OPERATION) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{operation}: {name} is {value!r}. Give a whole number.")
    if not least <= number <= most:
        raise ValueError(f"{operation}: {name} is {number}. Give {least} to {most}.")
    return number


def check_shard(shard: Any) -> tuple[int, int] | None:
    """None for "auto"."""
    if shard is None:
        return 0, 1
    if isinstance(shard, str) and shard == "auto":
        return None
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise (ValueError if isinstance(shard, str | tuple | list) else TypeError)(
            f'{OPERATION}: shard is {shard!r}. Give (rank, world_size), "auto" or None.'
        )
    world_size = whole_number("the shard's world size", shard[1], 1, MOST_RANKS)
    return whole_number("the shard's rank", shard[0], 0, world_size - 1), world_size


def find_shard() -> tuple[int, int]:
    """Asks only frameworks that the program has imported, and starts none of them."""
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    jax = sys.modules.get("jax")
    # Older releases cannot say whether asking for the count would start anything.
    started = jax and getattr(jax.distributed, "is_initialized", lambda: True)()
    started = started or jax_has_started()  # a TPU pod's processes find each other by themselves
    if jax and started and jax.process_count() > 1:
        return jax.process_index(), jax.process_count()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if world_size in ("", "1"):
        return 0, 1
    if not (
        rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size) <= MOST_RANKS
    ):
        raise ValueError(
            f'{OPERATION}: shard="auto" found RANK={rank!r} and WORLD_SIZE={world_size!r}. Start '
            "the process group first, or give shard=(rank, world_size)."
        )
    return int(rank), int(world_size)


def save(order: Order, position: Position) -> dict[str, int]:
    return {
        "version": STATE_VERSION,
        "seed": order.seed,
        "epoch": position.epoch,
        "length": order.length,
        "offset": position.offset,
    }


def restore(order: Order, state: Any) -> Position:
    operation = f"{OPERATION}.load_state_dict"
    if not isinstance(state, Mapping):
        raise TypeError(f"{operation}: the state is a {type(state).__name__}. Give a state_dict().")
    if "version" in state and state["version"] != STATE_VERSION:
        raise ValueError(
            f"{operation}: the state has version {state['version']!r}, and this Forebay reads "
            f"version {STATE_VERSION}. Upgrade Forebay."
        )
    if missing := save(order, Position(0, 0)).keys() - state.keys():
        raise ValueError(f'{operation}: the state lacks "{min(missing)}". Give a state_dict().')
    for name, own in (("seed", order.seed), ("length", order.length)):
        if whole_number(name, state[name], -(2**63), 2**64 - 1, operation) != own:
            raise ValueError(
                f"{operation}: the state is for {name} {state[name]}, but this loader's is {own}, "
                "so its order is another. Use the same, or set_epoch() to start an epoch afresh."
            )
    return Position(
        whole_number("epoch", state["epoch"], 0, MOST_SAMPLES, operation),
        whole_number("offset", state["offset"], 0, order.length, operation),
    )
