"""A source's saved state as of each batch, since the source itself is ahead of the loop."""

import copy
import time
from collections.abc import Callable

# As torch, Grain and DALI name them.
GETTERS = ("state_dict", "get_state", "checkpoints")
SETTERS = ("load_state_dict", "set_state")

CHEAP_S = 1e-3  # a state that takes less is never worth the reading ahead
COSTLY_IN_A_ROW = 3

Snapshot = dict[str, object]  # by getter: its result, or its error


class SourceStates:
    """Snapshots by the number of batches made, until they prove to cost more than the batches.

    `earlier` gives the snapshot while batches still come from an earlier pass. `delivered` is how
    many the loop has. `on_costly` says whether it could stop the reading ahead.
    """

    def __init__(
        self,
        source: object,
        earlier: Callable[[], Snapshot | None],
        delivered: Callable[[], int],
        on_costly: Callable[[], bool],
    ) -> None:
        self._getters = getters_of(source)
        self._earlier, self._delivered, self._on_costly = earlier, delivered, on_costly
        self._snapshots: dict[int, Snapshot] = {}
        self._oldest = self._costly = 0
        self._is_on_demand = False
        self._begun_at = 0.0
        self.end_batch(0)

    def at(self, delivered: int) -> Snapshot | None:
        """None if the source has not moved since."""
        return self._snapshots.get(delivered)

    def begin_batch(self, made: int) -> None:
        while self._oldest < self._delivered() - 1:
            self._snapshots.pop(self._oldest, None)
            self._oldest += 1
        if made not in self._snapshots:
            problem = RuntimeError(
                "prefetch: the source's state is not known, since next() was interrupted while it "
                "made a batch. Take that batch first, or pass depth=2."
            )
            self._snapshots[made] = dict.fromkeys(self._getters, problem)
        self._begun_at = time.perf_counter()

    def end_batch(self, made: int) -> None:
        if earlier := self._earlier():
            self._snapshots[made] = earlier
        elif not (self._is_on_demand and made == self._delivered() + 1):
            making_s, before = time.perf_counter() - self._begun_at, time.thread_time()
            self._snapshots[made] = {name: _ask(getter) for name, getter in self._getters.items()}
            is_costly = time.thread_time() - before > max(making_s, CHEAP_S)
            self._costly = self._costly + 1 if is_costly else 0
            if self._costly == COSTLY_IN_A_ROW:
                self._is_on_demand = self._on_costly()

    def release_source(self) -> None:
        self._getters = {}


def _ask(getter: Callable[[], object]) -> object:
    try:
        return copy.deepcopy(getter())
    except Exception as error:  # of concern only to someone who asks for the state
        return error.with_traceback(None)


def getters_of(source: object) -> dict[str, Callable[[], object]]:
    return {name: getter for name in GETTERS if callable(getter := getattr(source, name, None))}
