"""What a `Loader`'s worker process does."""

import pickle
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _native
from .._base import errors
from .._frameworks import load
from .._pipeline.workers import child, reseeding
from .._sampling.order import OPERATION
from .._transfer.batch import Packed
from .._transfer.routing import Routing
from .._transfer.serialize import Serializer, error_message
from .._tree.keep_on_host import KeepOnHost
from .reader import Maker, Recipe


@dataclass
class Job:
    """What a worker process does. The brief is an Order and a Position."""

    recipe: Recipe
    routing: Routing
    keep: KeepOnHost
    inherited: reseeding.Named | None = None  # the generators that a forked worker will have

    def roots(self) -> dict[str, object]:
        return {"dataset": self.recipe.dataset, "collate": self.recipe.collate}

    def find_generators(self) -> reseeding.Named:
        return reseeding.search_for(self.recipe).find(self.roots())

    def before_fork(self) -> None:
        """The parent searches, since a worker would copy each page of objects that it touched."""
        self.inherited = self.find_generators()

    def start(self, link: _native.WorkerClient, number: int) -> child.Handler:
        return _Worker(self, link, number).handle


class _Worker:
    def __init__(self, job: Job, link: _native.WorkerClient, number: int) -> None:
        self._link, self._number, self._keep = link, number, job.keep
        self._maker = Maker(job.recipe, link, Serializer(OPERATION, job.routing, job.keep))
        self._set_epoch = getattr(job.recipe.dataset, "set_epoch", None)
        self._epoch: int | None = None
        self._seed_torch: Callable[[int], object] | None = None
        self._meet_torch()
        self._roots = job.roots()
        generators = job.find_generators() if job.inherited is None else job.inherited
        self._reseeder = reseeding.Reseeder(generators)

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
            self._link.put([], [], error_message(type(error), message, error.__cause__))
        finally:
            self._maker.release()

    def _make(self, ticket: int) -> Packed:
        epoch, indices, seeds = self._schedule.task(ticket)
        for_python, for_numpy, for_torch = seeds
        if self._set_epoch and epoch != self._epoch:
            self._set_epoch(epoch)
            self._reseeder.update(reseeding.find_near(self._roots))  # it may have made new ones
            self._epoch = epoch
        self._keep.insists = ticket == 0
        random.seed(for_python)
        np.random.seed(for_numpy)
        if self._seed_torch:
            self._seed_torch(for_torch)
        self._reseeder.seed(seeds)
        return self._maker.make(indices)
