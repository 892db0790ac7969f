"""A source's saved state as of each batch, since the source itself is ahead of the loop."""

import copy
import time
from collections.abc import Callable

from .._prefetch import OPERATION

# As torch, Grain and DALI name them.
GETTERS = ("state_dict", "get_state", "checkpoints")
SETTERS = ("load_state_dict", "set_state")

CHEAP_S = 1e-3  # a state that takes less is never worth the reading ahead
COSTLY_IN_A_ROW = 3

Snapshot = dict[str, object]  # by getter: its result, or its error


class SourceStates:
    """Snapshots by the number of batches made. They stop if they cost more than the batches."""

    def __init__(self, getters: dict[str, Callable[[], object]]) -> None:
        self._getters = getters
        self.snapshots: dict[int, Snapshot] = {}
        self._costly = 0
        self._begun_at = 0.0

    @property
    def are_costly(self) -> bool:
        return self._costly >= COSTLY_IN_A_ROW

    def begin_batch(self, made: int) -> None:
        self._begun_at = time.perf_counter()
        if made not in self.snapshots:
            problem = (
                f"{OPERATION}: the source's state is not known, since next() was interrupted "
                "while it made a batch. Take that batch first, or pass depth=2."
            )
            self.snapshots[made] = dict.fromkeys(self._getters, RuntimeError(problem))

    def take(self, made: int) -> None:
        making_s, before = time.perf_counter() - self._begun_at, time.thread_time()
        self.snapshots[made] = {name: _ask(getter) for name, getter in self._getters.items()}
        if not self.are_costly:
            is_costly = time.thread_time() - before > max(making_s, CHEAP_S)
            self._costly = self._costly + 1 if is_costly else 0

    def release_source(self) -> None:
        self._getters = {}


def _ask(getter: Callable[[], object]) -> object:
    try:
        return copy.deepcopy(getter())
    except Exception as error:  # of concern only to someone who asks for the state
        return error.with_traceback(None)


def getters_of(source: object) -> dict[str, Callable[[], object]]:
    return {name: getter for name in GETTERS if callable(getter := getattr(source, name, None))}
