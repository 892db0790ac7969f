"""Feature tables and random ids, for the workloads that gather rows."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import forebay as fb
from forebay import _native

from .model import Array, Batch, Contender, Inputs, Tensor

ID_SETS = 8  # taken in turn: far more rows than the processor's cache holds
MEMORY_SHARE = 0.6

Gather = Callable[[Array], Tensor]


def rows_that_fit(rows: int, width: int, contenders: int) -> int:
    """Each contender has a table of its own, and all of them exist at once."""
    return min(rows, int(MEMORY_SHARE * _native.resource_limits()[1]) // (contenders * width * 4))


def make_inputs(rows: int, width: int, count: int) -> Inputs:
    """A table of float32, then sets of `count` ids."""
    table = np.arange(rows, dtype=np.float32)[:, None] + np.arange(width, dtype=np.float32) / width
    return [table, *np.random.default_rng(0).integers(0, rows, (ID_SETS, count))]


def gathering(name: str, prepare: Callable[[Inputs], Gather], **settings: Any) -> Contender:
    """`prepare` is not timed. It gives the function from ids to their rows."""

    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        return map(prepare(inputs), itertools.islice(itertools.cycle(inputs[1:]), count))

    return Contender(name, deliver, **settings)


def _table(options: dict[str, Any], inputs: Inputs) -> Gather:
    table = fb.FeatureTable(inputs[0], **options)
    if options.get("method") == "direct" and not table.stats()["pinned"]:
        raise RuntimeError("the table could not be pinned")
    return table.__getitem__


def forebay(name: str, **options: Any) -> Contender:
    needs = (options["framework"],) if "framework" in options else ()
    return gathering(name, partial(_table, options), needs=needs)
