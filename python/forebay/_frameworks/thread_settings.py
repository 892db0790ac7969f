"""Carries each framework's thread-local settings to the thread that runs a user's source."""

import contextlib
from collections.abc import Callable, Iterator

from . import imported
from .releases import warn_of_change

_FRAMEWORKS = ("numpy", "torch", "cupy", "jax", "tensorflow", "keras")


def thread_state() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Reads this thread's modes, devices and streams. The result gives them to another."""
    settings = []
    for name in _FRAMEWORKS:
        try:
            if framework := imported(name):
                settings.append(framework.thread_settings())
        except (AttributeError, ImportError) as error:
            warn_of_change(name, error, "a source's thread does not get its thread-local settings")

    @contextlib.contextmanager
    def restore() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for apply in settings:
                apply(stack)
            yield

    return restore
