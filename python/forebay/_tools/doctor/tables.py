"""Checks the gather kernel, through a `FeatureTable` of each kind."""

import warnings
from collections.abc import Callable
from typing import Literal

import numpy as np

import forebay as fb

from ..._frameworks.base import Array
from .. import gpus
from .findings import Finding
from .transfers import WRONG_BYTES

WIDTHS = (1, 7, 16, 100, 512, 1030)  # in bytes, for each alignment that the kernel tells apart
# Each method, with the share of the table that is cached.
WAYS: list[tuple[Literal["staged", "direct"], float]] = [
    ("staged", 0),
    ("staged", 0.2),
    ("direct", 0),
    ("direct", 0.2),
]


def check(framework: str, device: str, to_numpy: Callable[[Array], Array]) -> Finding:
    random, rows = np.random.default_rng(0), gpus.sized(20_000, 50)
    ids = random.integers(0, rows, rows)
    results = []
    with warnings.catch_warnings(record=True) as fallbacks:
        warnings.simplefilter("always")
        for width in WIDTHS:
            array = random.integers(0, 256, (rows, width), np.uint8)
            for method, cache in WAYS:
                size = int(cache * array.nbytes)
                with fb.FeatureTable(
                    array, device, framework=framework, method=method, device_cache=size
                ) as table:
                    results.append(np.array_equal(to_numpy(table[ids]), array[ids]))
    facts = {"gathers": len(results), "wrong": results.count(False)}
    if not all(results):
        text = "{wrong} of {gathers} gathers were wrong".format(**facts)
        return Finding("table", "failed", text, WRONG_BYTES, facts)
    if fallbacks:
        return Finding("table", "warning", str(fallbacks[0].message), "Rows stay right.", facts)
    return Finding(
        "table", "ok", f"{len(results)} gathers were right, by every method", None, facts
    )
