"""Keeps a forked worker from waiting for ever on a thread that the fork left behind."""

import sys

from ... import _native
from ..._frameworks import jax_has_started

EXIT_STATUS = 86
DEADLOCK_TIMEOUT_S = 5.0


def watch() -> None:
    """For a forked worker. Ends it once none of its threads can ever run again."""
    _native.exit_on_deadlock(DEADLOCK_TIMEOUT_S, EXIT_STATUS)


def explain(operation: str) -> str:
    remedy = (
        'mode="spawn" or mode="thread"'
        if operation == "Loader"
        else 'multiprocessing_context="spawn"'
    )
    return (
        "it was deadlocked. A fork copies locks but not threads, so a forked worker cannot use a "
        "thread pool that the parent has started, such as OpenMP's, a Rust library's, JAX's or "
        f"TensorFlow's, or a lock that was held at the fork. Pass {remedy}."
    )


def finish_arrays() -> None:
    """For the parent, before it forks: an array that is still being computed never would be."""
    if not jax_has_started():
        return
    jax = sys.modules["jax"]
    try:
        jax.block_until_ready(jax.live_arrays("cpu"))
    except RuntimeError as error:  # it has no CPU back end, or an array was just donated
        if type(error) not in (RuntimeError, jax.errors.JaxRuntimeError):
            raise
