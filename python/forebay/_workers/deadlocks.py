"""Keeps a forked worker from waiting for ever on the threads of JAX or TensorFlow.

A fork leaves those threads behind. Reading a finished array does not need them; computing does.
"""

import contextlib
import os
import re
import sys
import threading
import time

from .._frameworks import jax_has_started

EXIT_STATUS = 86
PATIENCE_S = 5.0
EXPLANATION = (
    "it was stuck in JAX or TensorFlow, which cannot compute in a forked process. Let the dataset "
    'hold NumPy arrays, or use threads or the "spawn" way to start workers.'
)

_COMPUTING = re.compile(r"/(jax/_src|tensorflow/python/(eager|framework|ops|data))/|/jax_adapter")


def finish_arrays() -> None:
    """For the parent, before it forks: an array that is still being computed never would be."""
    with contextlib.suppress(Exception):  # it has no CPU back end, or an array was just donated
        if jax_has_started():
            jax = sys.modules["jax"]
            jax.block_until_ready(jax.live_arrays("cpu"))


def watch() -> None:
    """For a forked worker. Ends it if it sleeps in either framework, with nothing else at work."""
    if "jax" in sys.modules or "tensorflow" in sys.modules:
        own = threading.current_thread()
        threading.Thread(target=_watch, args=(own,), name="forebay-watch", daemon=True).start()


def _watch(worker: threading.Thread) -> None:
    before = None
    while True:
        time.sleep(PATIENCE_S)
        frame = sys._current_frames().get(worker.ident or 0)
        now = _activity() if frame and _COMPUTING.search(frame.f_code.co_filename) else None
        if now and now == before:
            os._exit(EXIT_STATUS)
        before, frame = now, None


def _activity() -> dict[str, list[str]] | None:
    """How often each other thread has been switched out. None unless all are asleep."""
    counts = {}
    try:
        for task in set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}:
            with open(f"/proc/self/task/{task}/status") as file:
                status = file.read()
            if "\nState:\tS" not in status:
                return None
            if not status.startswith("Name:\tforebay"):  # ours look for the parent now and then
                counts[task] = re.findall(r"ctxt_switches:\t(\d+)", status)
    except OSError:
        return None
    return counts
