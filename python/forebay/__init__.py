"""Forebay keeps an accelerator fed: it moves batches to the device ahead of need."""

from ._memory import memory_stats, set_pinned_limit
from ._native import Closed
from ._prefetch import Prefetcher, prefetch
from ._queue import Queue

__version__ = "0.1.0"
__all__ = ["Closed", "Prefetcher", "Queue", "memory_stats", "prefetch", "set_pinned_limit"]
