"""Forebay keeps an accelerator fed: it moves batches to the device ahead of need."""

import importlib
from typing import TYPE_CHECKING, Any

from . import _lifetime  # noqa: F401 (it must know the main thread, and hear of every fork)
from ._native import Closed

if TYPE_CHECKING:
    from ._images.images import Images
    from ._loading.arrays import Arrays
    from ._loading.loader import Loader
    from ._loading.npy import NpyFile, open_npy
    from ._memory import memory_stats, set_pinned_limit
    from ._prefetch import Prefetcher, prefetch
    from ._profile.profiling import Profile, profile
    from ._profile.report import Report
    from ._profile.watching import watch
    from ._queue import Queue
    from ._readback import Readback, flush, readback
    from ._table.table import FeatureTable

__version__ = "0.1.0"
__all__ = [
    "Arrays",
    "Closed",
    "FeatureTable",
    "Images",
    "Loader",
    "NpyFile",
    "Prefetcher",
    "Profile",
    "Queue",
    "Readback",
    "Report",
    "flush",
    "memory_stats",
    "open_npy",
    "prefetch",
    "profile",
    "readback",
    "set_pinned_limit",
    "watch",
]

# Each part is imported when first used, so that importing the package takes a few milliseconds.
_PARTS = {
    "_images.images": ("Images",),
    "_loading.arrays": ("Arrays",),
    "_loading.loader": ("Loader",),
    "_loading.npy": ("NpyFile", "open_npy"),
    "_memory": ("memory_stats", "set_pinned_limit"),
    "_prefetch": ("Prefetcher", "prefetch"),
    "_profile.profiling": ("Profile", "profile"),
    "_profile.report": ("Report",),
    "_profile.watching": ("watch",),
    "_queue": ("Queue",),
    "_readback": ("Readback", "flush", "readback"),
    "_table.table": ("FeatureTable",),
}
_MODULES = ("hf", "keras", "pyg", "torch")  # these import their frameworks


def _find(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for part, names in _PARTS.items():
        if name in names:
            found = getattr(importlib.import_module(f"{__name__}.{part}"), name)
            return globals().setdefault(name, found)
    advice = ". It is forebay.torch.DataLoader" if name == "DataLoader" else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")


if not TYPE_CHECKING:  # which would take any misspelt name for good
    __getattr__ = _find


def __dir__() -> list[str]:
    return sorted({*(name for name in globals() if name.startswith("__")), *__all__})
