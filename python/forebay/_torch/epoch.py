"""One epoch of a sampler, and enough about it to replay it in another process.

A sampler cannot be asked where it is. So a state holds the generators as the epoch found them,
and resuming runs the sampler again up to the same place, loading nothing.
"""

import copy
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from . import OPERATION, random_state
from .random_state import GLOBAL, TORCH, States
from .sampling import END, ArrayDraws, Draws, draw_seed, is_stock

STATE_VERSION = 1
_KEYS = {"batches", "rank", "sampler_epoch", "base_seed", "at_iter", "at_first_draw", "at_save"}
_KEYS |= {"first_batch", "next", "missing", "exhausted"}


class Epoch:
    """Tasks are numbered from 0. After a resume, they stand for the batches that were left."""

    def __init__(self, sampler: Any, generator: Any, is_iterable: bool) -> None:
        self.base_seed = 0
        self._sampler, self._generator = sampler, generator
        self.in_arrays = is_stock(sampler)  # whether tasks are slices of an array
        self._generators = (
            {} if is_iterable else random_state.find(sampler, generator, self.in_arrays)
        )
        self._sampler_epoch = _epoch_of(sampler)
        self._draws: Draws | None = None
        self._at_iter: States = {}
        self._at_first_draw: States | None = None
        self._uses_torch = False  # the sampler has drawn from the global generator
        self._first_batch: Any = None
        self._missing: Sequence[int] = ()  # places before the next that are still to come
        self._next = 0

    def begin(self, workers: bool, base_seed: int | None, saved: Mapping[str, Any] | None) -> None:
        """Draws as torch does. `base_seed` is that of workers that have persisted."""
        if saved is not None and self._resume(saved):
            # The same seed would give the rest of the epoch its first batches' augmentation.
            self.base_seed = (saved["base_seed"] + 1024 * saved["next"]) % 2**63
            return
        if workers and base_seed is None:
            self._new_draws()
            base_seed = draw_seed(self._generator)
        self._open()
        self.base_seed = draw_seed(self._generator) if base_seed is None else base_seed

    def task(self, number: int) -> Any:
        """Its indices, or END. Numbers must not go back."""
        draws = self._draws
        if draws is None:
            return END
        if self._at_first_draw is None:
            self._draw_first(draws)
        missing = self._missing
        return draws.at(missing[number] if number < len(missing) else self._place(number))

    def _draw_first(self, draws: Draws) -> None:
        before = random_state.capture(self._generators)
        try:
            first = draws.at(0)  # a sampler may refill its list, and a slice holds the whole order
            self._first_batch = first.copy() if type(first) in (list, np.ndarray) else first
            self._uses_torch |= TORCH in before if self.in_arrays else _has_drawn(before)
            self._at_first_draw = before
        except BaseException:
            if self.in_arrays:  # or, after Ctrl-C, the next try would shuffle differently
                random_state.apply(self._generators, before)
                self._draws = self._new_draws()
            raise

    def end(self) -> None:
        self._draws = None  # and with it, an index for each sample

    def state(self, owed: Sequence[int], unsent: int, exhausted: bool) -> dict[str, Any]:
        """`owed` are the tasks before `unsent` that have not been delivered."""
        missing = [*map(self._place, owed), *self._missing[unsent:]]
        now = random_state.capture(self._generators)
        may_use_torch = self._uses_torch or self._at_first_draw is None
        for name in GLOBAL[1:] if may_use_torch else GLOBAL:
            now.pop(name, None)
        return {
            "batches": _length(self._sampler),
            "rank": _rank(),
            "sampler_epoch": self._sampler_epoch,
            "base_seed": self.base_seed,
            "at_iter": random_state.to_json(self._at_iter),
            "at_first_draw": random_state.to_json(self._at_first_draw),
            "at_save": random_state.to_json(now),
            "first_batch": _digest(self._first_batch),
            "next": self._place(max(unsent, len(self._missing))),
            "missing": missing,
            "exhausted": exhausted,
        }

    def _place(self, number: int) -> int:
        extra = number - len(self._missing)
        return self._missing[number] if extra < 0 else self._next + extra

    def _open(self) -> None:
        self._at_iter = random_state.capture(self._generators)
        self._draws = self._new_draws()
        self._uses_torch |= not self.in_arrays and _has_drawn(self._at_iter)
        self._at_first_draw = None

    def _new_draws(self) -> Draws:
        return ArrayDraws(self._sampler) if self.in_arrays else Draws(self._sampler)

    def _resume(self, saved: Mapping[str, Any]) -> bool:
        """False if the epoch that was saved is over, and a new one is to begin."""
        if saved["sampler_epoch"] != self._sampler_epoch and not saved["exhausted"]:
            return False
        generators, same_rank = self._generators, saved["rank"] == _rank()
        shared = {name: each for name, each in generators.items() if name in GLOBAL}
        before = random_state.capture(shared)
        over = saved["exhausted"] or (saved["next"] == saved["batches"] and not saved["missing"])
        try:
            if saved["exhausted"]:
                random_state.apply(generators, saved["at_save"])
            else:
                self._replay(saved, over)
        finally:
            random_state.apply(shared, before)
        # Later epochs' orders come from this. Another rank's would give all ranks one stream.
        if same_rank and TORCH in generators:
            random_state.apply({TORCH: generators[TORCH]}, saved["at_save"])
        expected = saved["first_batch"]
        if (
            not over
            and same_rank
            and expected is not None
            and expected != _digest(self._first_batch)
        ):
            warnings.warn(
                f"{OPERATION}: the sampler did not repeat the saved epoch's order, so the rest of "
                "this epoch may repeat some samples and miss others. Give the sampler the same "
                "arguments, and have it draw from a generator that is one of its attributes.",
                stacklevel=5,
            )
        return not over

    def _replay(self, saved: Mapping[str, Any], to_the_end: bool) -> None:
        random_state.apply(self._generators, saved["at_iter"])
        self._open()
        assert self._draws is not None
        if saved["at_first_draw"] is None:  # it was saved before the first batch
            random_state.apply(self._generators, saved["at_save"])
            return
        random_state.apply(self._generators, saved["at_first_draw"])
        self.task(0)
        if to_the_end:
            self._draws.at(saved["next"])
        else:
            self._missing, self._next = sorted(saved["missing"]), saved["next"]
            self._draws.at(max(self._place(0) - 1, 0))


def wrap_state(epoch: dict[str, Any] | None, resumable: bool = True) -> dict[str, Any]:
    return {"version": STATE_VERSION, "resumable": resumable, "epoch": copy.deepcopy(epoch)}


def unwrap_state(state: Any, sampler: Any) -> dict[str, Any] | None:
    """Checks it, and puts a sampler that has epochs in the saved one."""
    operation = f"{OPERATION}.load_state_dict"
    if not isinstance(state, Mapping):
        raise TypeError(f"{operation}: the state is a {type(state).__name__}. Give a state_dict().")
    if state.get("version", STATE_VERSION) != STATE_VERSION:
        raise ValueError(
            f"{operation}: the state has version {state['version']!r}, and this Forebay reads "
            f"version {STATE_VERSION}. Upgrade Forebay."
        )
    saved = state.get("epoch")
    is_whole = saved is None or (isinstance(saved, Mapping) and saved.keys() >= _KEYS)
    if not (is_whole and state.keys() >= {"version", "resumable", "epoch"}):
        raise ValueError(f"{operation}: this is not a state of Forebay's DataLoader.")
    if not state["resumable"]:
        warnings.warn(
            f"{operation}: a position in an iterable dataset or a DataPipe cannot be saved, so it "
            "will start from its beginning.",
            stacklevel=3,
        )
    if saved is None:
        return None
    if saved["batches"] != _length(sampler):
        is_over = saved["exhausted"] or saved["next"] == saved["batches"]
        if is_over:
            return None
        raise ValueError(
            f"{operation}: the state is from the middle of an epoch of {saved['batches']} batches, "
            f"and this loader has {_length(sampler)}. Use the same dataset and batch size."
        )
    for _, each in random_state.chain(sampler):
        if saved["sampler_epoch"] is not None and _has_epochs(each):
            each.set_epoch(saved["sampler_epoch"])
    return copy.deepcopy(dict(saved))


def _has_drawn(before: States) -> bool:
    return TORCH in before and not torch.equal(before[TORCH], torch.get_rng_state())


def _has_epochs(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") and isinstance(getattr(sampler, "epoch", None), int)


def _epoch_of(sampler: Any) -> int | None:
    return next((s.epoch for _, s in random_state.chain(sampler) if _has_epochs(s)), None)


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):
        return None


def _rank() -> int:
    group = torch.distributed
    return group.get_rank() if group.is_available() and group.is_initialized() else 0


def _digest(indices: Any) -> int | None:
    if isinstance(indices, np.ndarray | torch.Tensor):
        indices = indices.tolist()
    items = indices if type(indices) in (list, tuple) else [indices]
    if not all(isinstance(item, int | str | np.integer) for item in items):
        return None  # its repr may hold an address
    return zlib.crc32(" ".join(map(str, items)).encode(errors="replace"))
