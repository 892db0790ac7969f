"""Forebay keeps an accelerator fed: it moves batches to the device ahead of need."""

import importlib
from typing import TYPE_CHECKING, Any

from ._images.images import Images
from ._loading.arrays import Arrays
from ._loading.loader import Loader
from ._loading.npy import NpyFile, open_npy
from ._memory import memory_stats, set_pinned_limit
from ._native import Closed
from ._prefetch import Prefetcher, prefetch
from ._queue import Queue

if TYPE_CHECKING:
    from ._readback import Readback, flush, readback

__version__ = "0.1.0"
__all__ = [
    "Arrays",
    "Closed",
    "Images",
    "Loader",
    "NpyFile",
    "Prefetcher",
    "Queue",
    "Readback",
    "flush",
    "memory_stats",
    "open_npy",
    "prefetch",
    "readback",
    "set_pinned_limit",
]


def __getattr__(name: str) -> Any:
    """`fb.torch` and `fb.hf` import torch, so they wait until they are asked for."""
    if name in ("torch", "hf"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("Readback", "flush", "readback"):  # concurrent.futures takes milliseconds to import
        found = getattr(importlib.import_module(f"{__name__}._readback"), name)
        return globals().setdefault(name, found)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
