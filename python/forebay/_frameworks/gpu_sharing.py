"""Keeps Forebay out of the frameworks' way on a GPU that they share: its memory, and captures."""

import contextlib

from .. import _native
from . import imported


def release_caches(gpu: int) -> None:
    """Has each framework give the driver back the memory that it keeps for reuse.

    Native code calls this, on the thread that waits for a batch, when that GPU has no room.
    """
    for name in ("torch", "cupy"):
        if framework := imported(name):
            framework.release_cache(gpu)


def relax_capture_mode() -> None:
    """Makes this thread, one of Forebay's, harmless to a CUDA graph that another is capturing.

    By default an allocation on any thread ruins the capture, and the program cannot know when ours
    run. It never starts CUDA.
    """
    if (torch := imported("torch")) and torch.cuda_has_started():
        with contextlib.suppress(RuntimeError):  # another vendor's GPU
            _native.require_gpu("", 0)
    _native.relax_capture_mode()
