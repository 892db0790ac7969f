"""One epoch of an iterable dataset, which is resumed by reading it again up to the same batch."""

import zlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch.utils.data import BatchSampler

from ..._sampling.sampler import Task
from ..._tree.walker import flatten, other_leaves
from . import OPERATION, formats, random_state, samplers
from .formats import Saved
from .random_state import GLOBAL, TORCH, States
from .samplers import AnySampler
from .sampling import END, SamplerCursor, draw_seed

MAX_CHECKED_VALUES = 4096  # of each leaf of the first batch


class Batches(Protocol):
    def skip(self) -> None: ...

    def has_more(self) -> bool: ...


class StreamEpoch:
    """A task is the number of samples in a batch, which torch takes from the batch sampler."""

    in_arrays = False
    may_draw_ahead = True

    def __init__(
        self,
        dataset: object,
        batch_sampler: AnySampler,
        generator: torch.Generator | None,
        workers: int,
        in_order: bool,
    ) -> None:
        self.base_seed = 0
        self._dataset, self._batch_sampler, self._generator = dataset, batch_sampler, generator
        self._workers, self._in_order = workers, in_order or workers < 2
        self._generators = random_state.find(dataset, generator, False)
        self._dataset_epoch = samplers.epoch_of(dataset)
        self._draws: SamplerCursor | None = None
        self._size: int | None = None  # if it is fixed for the epoch
        self._at_iter: States = {}
        self._at_first_draw: States | None = None
        self._first_batch: list[object] | None = None
        self._used = [TORCH] if workers and generator is None else []  # for the workers' seeds
        if not workers:  # until the first batch has shown which
            self._used = list(GLOBAL)
        self._resumes: tuple[Saved, States] | None = None  # with the generators as it found them
        self._has_ended = False

    def begin(self, workers: bool, base_seed: int | None, saved: Saved | None) -> None:
        """Draws as torch does. `base_seed` is that of an iterator that is used again."""
        if self._batch_sampler is None:
            self._size = 1
        elif type(self._batch_sampler) is not BatchSampler:
            self._draws = SamplerCursor(self._batch_sampler)
        if saved is not None:
            is_same_epoch = saved["sampler_epoch"] in (None, self._dataset_epoch)
            if is_same_epoch and not saved["exhausted"]:
                self._resumes = saved, random_state.capture(self._generators)
                random_state.apply(self._generators, saved["at_iter"])
                self.base_seed = saved["base_seed"]
                self._at_iter = random_state.capture(self._generators)
                return
            if saved["rank"] == formats.rank():
                self._apply(saved["at_save"], but=set(GLOBAL) - set(saved["used"]))
        self.base_seed = draw_seed(self._generator) if base_seed is None else base_seed
        self._at_iter = random_state.capture(self._generators)

    def task(self, number: int) -> Task:
        if self._has_ended:
            return END
        if self._at_first_draw is None:
            self._at_first_draw = random_state.capture(self._generators)
        if self._draws is not None:
            indices = self._draws.at(number)
            return END if indices is END else len(indices)
        if self._size is None and self._batch_sampler.drop_last:
            self._size = self._batch_sampler.batch_size
        return self._size or self._batch_sampler.batch_size

    def note_batch(self, batch: object) -> None:
        """Keeps a little of the first, by which to know it again."""
        if self._first_batch is None:
            if not self._workers:
                self._used = random_state.moved(self._generators, self._at_iter)
            self._first_batch = _excerpts(batch)

    def catch_up(self, batches: Batches) -> bool:
        """Drops the batches that a saved run had delivered. False if that was all of them."""
        if self._resumes is None:
            return True
        (saved, before), self._resumes = self._resumes, None
        try:
            used = self._read_again(saved, batches)
        except BaseException:
            random_state.apply(self._generators, before)
            raise
        unused = set(GLOBAL) - set(used) - set(saved["used"])
        self._apply(saved["at_save"], but=unused)
        self._apply(before, but=before.keys() - unused)
        return saved["next"] == 0 or batches.has_more()

    def _read_again(self, saved: Saved, batches: Batches) -> list[str]:
        """Returns the generators that the dataset drew from after its first batch."""
        random_state.apply(self._generators, saved["at_first_draw"] or {})
        after_first: States = {}
        for number in range(saved["drawn"]):
            if not batches.has_more():
                raise _unlike(f"ended after {number} batches, and had given {saved['drawn']}")
            if number == 0:
                if saved["first_batch"] != _checksum(self._first_batch):
                    raise _unlike("began with another batch")
                after_first = random_state.capture(self._generators)
            if number < saved["next"]:
                batches.skip()
        used = random_state.moved(self._generators, after_first)
        now, then = random_state.capture(self._generators), saved["at_save"]
        if not all(samplers.equal(random_state.to_json(now[n]), then.get(n)) for n in used):
            raise _unlike("shares a global random generator with the loop")
        return used

    def _apply(self, generator_states: States, but: set[str]) -> None:
        wanted = {name: state for name, state in generator_states.items() if name not in but}
        random_state.apply(self._generators, wanted)

    def end(self) -> None:
        self._has_ended = True

    def state(self, _owed: Sequence[int], delivered: int, exhausted: bool) -> Saved:
        return formats.blank("iterable") | {
            "workers": self._workers,
            "in_order": self._in_order,
            "sampler_epoch": self._dataset_epoch,
            "sampler_epoch_at_save": samplers.epoch_of(self._dataset),
            "base_seed": self.base_seed,
            "at_iter": random_state.to_json(self._at_iter),
            "at_first_draw": random_state.to_json(self._at_first_draw),
            "at_save": random_state.to_json(random_state.capture(self._generators)),
            "used": self._used,
            "drawn": delivered,
            "first_batch": _checksum(self._first_batch),
            "next": delivered,
            "exhausted": exhausted,
        }


def _unlike(what: str) -> ValueError:
    return ValueError(
        f"{OPERATION}: the iterable dataset was read again to reach the saved position, but it "
        f"{what}, so resuming could repeat some samples and miss others. Use the same dataset and "
        "batch size, and have it draw from a generator of its own, seeded for each epoch. To start "
        "it from its beginning instead, load no state."
    )


def _excerpts(batch: object) -> list[object]:
    """Copies, since the loop may change the batch. Nothing waits for a GPU here."""
    try:
        arrays, tree = flatten(OPERATION, batch)
    except Exception:  # cyclic, vast or strange, which torch allows
        return []
    excerpts = [leaf for _, leaf in other_leaves(tree) if type(leaf) in (int, float, str)]
    for array in arrays:
        if type(array) is np.ndarray and not array.dtype.hasobject:
            excerpts += [array.shape, array.flat[:MAX_CHECKED_VALUES]]
        elif type(array) is torch.Tensor and _is_dense(array):
            excerpts += [(*array.shape,), array.detach().reshape(-1)[:MAX_CHECKED_VALUES].clone()]
    return excerpts


def _is_dense(tensor: torch.Tensor) -> bool:
    is_odd = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return (
        tensor.layout is torch.strided and not is_odd and (tensor.is_cpu or tensor.is_contiguous())
    )


def _checksum(excerpts: list[object] | None) -> int | None:
    if excerpts is None:
        return None
    values = [each.tolist() if hasattr(each, "tolist") else each for each in excerpts]
    return zlib.crc32(repr(values).encode())
