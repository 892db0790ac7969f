"""Keeps a source and the loop from drawing from one global random generator at the same time."""

import time
from collections import Counter

from .._base.warning import warn
from .._frameworks import global_random
from .._frameworks.global_random import States

WATCHED_STEPS = 3  # of the loop, before a source that draws is read ahead
CHECK_PERIOD_S = 0.025  # reading every generator takes about 0.1 ms
MIN_IDLE_S = 1e-4  # a source that goes on sooner has not waited for the loop
WATCH_INTERVALS = 64, 1024  # the fewest and the most batches until it watches again


class RandomGuard:
    """Finds out who uses each global generator, and holds the source back if both sides do.

    While the source runs only inside `next()`, a change of state has one possible cause, and the
    draws come in the plain loop's order. So each pass begins that way, under watch. It is watched
    again if a generator changes unexpectedly, and now and then, since programs change.

    The consumer calls `enter` and `leave` around each wait for a batch. A lone producer calls
    `made` after each batch, so that the draws for batches that nobody took can be taken back, and
    `will_make` before it, which finds the draws of others in between.
    """

    def __init__(self, operation: str, earlier: "RandomGuard | None", shuffles_first: bool) -> None:
        """`earlier` is the last pass's. With `shuffles_first`, as an epoch of a loader does, draws
        for the first batch are no sign that more will come."""
        self._operation, self._shuffles_first = operation, shuffles_first
        self._by_source: set[str] = set(earlier._by_source if earlier else ())
        self._by_loop: set[str] = set(earlier._by_loop if earlier else ())
        self.shared: str | None = earlier.shared if earlier else None  # a generator that both use
        self._taken: str | None = None  # one that changed while the source was between batches
        self._has_source_ended = False
        self._is_late = False  # it was found to be shared only after reading ahead
        self._interval = self._until_watch = WATCH_INTERVALS[0]
        self._has_read_ahead = self._inside = False
        self._backlog = self._made = 0
        self._checked_at = self._made_at = 0.0
        self._after: dict[int, States] = {}  # by the number of batches made, if the source draws
        self._states: States = {}
        self._resets: Counter[str] = Counter()
        self._watch(1)
        self._look()

    def end(self) -> None:
        self.watching = False
        global_random.count_resets(self, False)

    def enter(self) -> None:
        """Needed only while `watching`."""
        if not (self._inside or self._backlog):
            self._by_loop |= self._look()
            self._inside = True

    def leave(self, ticket: int, depth: int) -> None:
        """`depth` is how far the source may have read past this ticket."""
        if self._after:
            self._after.pop(ticket - 1, None)
        if self._has_source_ended:
            self.will_make(self._made)
        if self._taken and self.shared is None:
            self._share(self._taken)
        if not self.watching:
            if self.shared is None:
                self._check(ticket, depth)
        elif self._backlog:
            self._backlog -= 1
            self._look()
        elif self._inside:
            self._inside = False
            self._judge(ticket)

    def will_make(self, ticket: int) -> None:
        left = self._after.get(ticket)
        if left and self._has_read_ahead and time.monotonic() - self._made_at > MIN_IDLE_S:
            now = global_random.read(left)
            self._taken = next((name for name in now if now[name] != left[name]), self._taken)

    def made(self, ticket: int, is_end: bool = False) -> None:
        if self._by_source and self.shared is None:
            self._after[ticket + 1] = global_random.read(self._by_source)
            self._made_at = time.monotonic()
        self._made, self._has_source_ended = ticket + 1, is_end

    @property
    def can_take_back(self) -> bool:
        return bool(self._after)

    def take_back(self, delivered: int) -> None:
        """Undoes the draws for the batches after these, unless others have drawn since."""
        global_random.replace(self._after.get(self._made, {}), self._after.get(delivered, {}))

    def put_back(self, delivered: int) -> None:
        """Undoes `take_back`, for batches that are wanted after all."""
        global_random.replace(self._after.get(delivered, {}), self._after.get(self._made, {}))

    def _watch(self, batches: int) -> None:
        self._to_watch, self.watching = batches, self.shared is None
        global_random.count_resets(self, self.watching)

    def _look(self) -> set[str]:
        """The generators that have been used since the last look."""
        before, resets = self._states, self._resets
        self._states, self._resets = global_random.read(), global_random.resets.copy()
        return {
            name
            for name, state in self._states.items()
            if before.get(name, state) != state or resets[name] != self._resets[name]
        }

    def _judge(self, ticket: int) -> None:
        known = set(self._states)
        drawn = self._look()
        if ticket == 0 and ((drawn and self._shuffles_first) or not known.issuperset(self._states)):
            return  # the second batch will tell
        self._by_source |= drawn
        if self._by_source and ticket <= 1:
            self._to_watch = 1 + WATCHED_STEPS - ticket
        self._to_watch -= 1
        if both := self._by_source & self._by_loop:
            self._share(min(both))
        elif self._to_watch <= 0:
            self.made(ticket)
            self._has_read_ahead, self._until_watch = True, self._interval
            self.end()

    def _check(self, ticket: int, depth: int) -> None:
        self._until_watch -= 1
        now = time.monotonic()
        if now - self._checked_at < CHECK_PERIOD_S:
            return
        self._checked_at, made = now, self._made
        is_due = self._until_watch <= 0 and bool(self._by_source or self._by_loop)
        is_new = bool(self._look() - self._by_source - self._by_loop)
        if is_due or is_new:
            self._interval = min(2 * self._interval, WATCH_INTERVALS[1])
            self._backlog = max(depth, made - ticket)
            self._watch(2)

    def _share(self, name: str) -> None:
        self.shared = name
        self._after.clear()
        self.end()
        self._is_late = self._has_read_ahead

    def issue_warning(self) -> None:
        if self._is_late:
            self._is_late = False
            warn(
                f"{self._operation}: the source and the loop have both begun to draw from the "
                f"global generator of {self.shared}, so reading ahead has stopped. The last draws "
                "came in another order than in a plain loop. To repeat a run exactly, give one "
                "side a generator of its own, or pass depth=0."
            )
