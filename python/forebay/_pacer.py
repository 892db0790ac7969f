"""Chooses how far to read ahead when `depth="auto"`."""

import resource
import time
from collections import deque
from collections.abc import Iterable

USUAL_DEPTH = 2
MOST_DEPTH = 8  # small batches go deeper, so that the two threads change places less often
SMALL_BATCHES_BYTES = 1 << 20

SAMPLE_STEPS = 5
SHORTEST_STEP_S = 300e-6  # for shorter steps, handing over on demand costs as much as a fight
CONTENDED_SWITCHES = 20  # voluntary context switches of the consumer in one step
REQUIRED_GAIN = 0.9  # reading ahead also hides hiccups, so it wins a near tie
FIRST_RETRIAL_STEPS = 250
LAST_RETRIAL_STEPS = 8000


def _count_switches() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _median(values: Iterable[float]) -> float:
    return sorted(values)[SAMPLE_STEPS // 2]


class Pacer:
    """Stops reading ahead when the source and the training loop fight for the GIL.

    Two threads of many small NumPy or torch calls pass the GIL back and forth at each one, which
    costs more than their overlap gains. The fight shows as context switches on the consumer. The
    pacer then times a few steps with the source running only while the consumer waits, and keeps
    the faster mode. It tries the other one again at growing intervals, since programs change.
    """

    def __init__(self) -> None:
        self.depth = USUAL_DEPTH  # zero while the source runs on demand
        self.on_demand = False  # the mode that was kept; a trial does not change it
        self.contended = False
        self._ahead = USUAL_DEPTH
        self._largest = 0
        self._steps: deque[tuple[float, int]] = deque(maxlen=SAMPLE_STEPS)
        self._to_beat: float | None = None  # during a trial, the kept mode's step time
        self._until_trial = 0
        self._interval = FIRST_RETRIAL_STEPS
        self.restart()

    def restart(self) -> None:
        """A new epoch begins: its first step is not typical."""
        self._time = 0.0
        self._switches: int | None = None

    def step(self, batch_bytes: int) -> int:
        """Called on the consumer's thread after each delivery. Returns the depth to use."""
        if batch_bytes >= self._largest:
            self._largest = batch_bytes + 1
            self._ahead = max(USUAL_DEPTH, min(MOST_DEPTH, SMALL_BATCHES_BYTES // self._largest))
            self.depth = self.depth and self._ahead
        before, self._time = self._time, time.perf_counter()
        seconds = self._time - before
        if seconds < SHORTEST_STEP_S and self.depth and self._to_beat is None:
            self._switches = None
            return self.depth
        switches, self._switches = self._switches, _count_switches()
        if switches is not None:
            self.observe(seconds, self._switches - switches)
        return self.depth

    def observe(self, seconds: float, switches: int) -> None:
        self._until_trial -= 1
        if self._until_trial >= (0 if self._to_beat is not None else SAMPLE_STEPS):
            return  # in a trial, the other mode's backlog is still being used up
        self._steps.append((seconds, switches))
        if len(self._steps) < SAMPLE_STEPS:
            return
        typical = _median(step[0] for step in self._steps)
        if self._to_beat is not None:
            self._conclude(typical, self._to_beat)
        elif self.on_demand or _median(step[1] for step in self._steps) >= CONTENDED_SWITCHES:
            self.contended = True
            self._to_beat = typical
            self._enter(not self.on_demand, 1 if self.on_demand else self._ahead)

    def _conclude(self, tried: float, kept: float) -> None:
        ahead, on_demand = (tried, kept) if self.on_demand else (kept, tried)
        self.on_demand = on_demand < REQUIRED_GAIN * ahead
        self._to_beat = None
        self._enter(self.on_demand, self._interval)
        self._interval = min(2 * self._interval, LAST_RETRIAL_STEPS)

    def _enter(self, on_demand: bool, unmeasured_steps: int) -> None:
        self.depth = 0 if on_demand else self._ahead
        self._until_trial = unmeasured_steps
        self._steps.clear()
