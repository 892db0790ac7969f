"""What a `Loader`'s worker process does."""

import pickle
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _native
from .._batch import Packed
from .._frameworks import load
from .._keep import KeepOnHost
from .._routing import Routing
from .._workers import child, errors
from .._workers.shipping import Shipper, error_note
from .making import Maker, Recipe
from .order import OPERATION


@dataclass(frozen=True)
class Job:
    """What a worker process does. The brief is an Order and a Position."""

    recipe: Recipe
    routing: Routing
    keep: KeepOnHost

    def start(self, link: _native.Link, number: int) -> child.Handler:
        return _Worker(self, link, number).handle


class _Worker:
    def __init__(self, job: Job, link: _native.Link, number: int) -> None:
        self._link, self._number, self._keep = link, number, job.keep
        self._maker = Maker(job.recipe, link, Shipper(OPERATION, job.routing, job.keep))
        self._set_epoch = getattr(job.recipe.dataset, "set_epoch", None)
        self._epoch: int | None = None
        self._seed_torch: Callable[[int], object] | None = None
        self._meet_torch()

    def _meet_torch(self) -> bool:
        if sys.modules.get("torch") is None:
            return False
        child.prepare_torch()
        adapter: Any = load("torch")
        self._seed_torch = adapter.seeder()
        return True

    def handle(self, ticket: int, _text: bytes, brief: bytes | None) -> None:
        if brief is not None:
            order, start = pickle.loads(brief)
            self._schedule = order.schedule(start)
        try:
            packed = self._make(ticket)
            if self._seed_torch is None and self._meet_torch():
                packed = self._make(ticket)  # the dataset imported torch, too late to be seeded
            self._link.put(*packed)
        except Exception as error:
            original = error.__cause__ or error
            told = error.args[0] if error.args and isinstance(error.args[0], str) else error
            message = f"{told}\n\nIn worker {self._number}:\n{errors.history(original)}"
            self._link.put([], [], error_note(type(error), message, error.__cause__))
        finally:
            self._maker.release()

    def _make(self, ticket: int) -> Packed:
        epoch, indices, (for_python, for_numpy, for_torch) = self._schedule.task(ticket)
        if self._set_epoch and epoch != self._epoch:
            self._set_epoch(epoch)
            self._epoch = epoch
        self._keep.insists = ticket == 0
        random.seed(for_python)
        np.random.seed(for_numpy)
        if self._seed_torch:
            self._seed_torch(for_torch)
        return self._maker.make(indices)
