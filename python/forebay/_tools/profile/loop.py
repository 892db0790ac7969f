"""The figures that a verdict rests on, drawn from a trace."""

import statistics
from collections import defaultdict
from functools import cached_property

from ... import _native
from .trace import MAKING, Ledger, Pipeline, Trace

FEWEST_STEPS = 2
FEWEST_WORKER_BATCHES = 3  # to compare a worker with the others


def ledgers_of_the_loop(trace: Trace) -> list[Ledger]:
    """Those of the thread that started the profile, or else of the one that ran for longest."""
    by_track: dict[int, list[Ledger]] = defaultdict(list)
    for ledger in trace.ledgers:
        by_track[ledger.track].append(ledger)
    enough = [all_ for all_ in by_track.values() if sum(x.steps for x in all_) >= FEWEST_STEPS]
    return max(
        enough,
        key=lambda each: (each[0].track == trace.home, sum(x.lost_s + x.busy_s for x in each)),
        default=[],
    )


class Loop:
    """One thread's steady state, over all the pipelines that it takes batches from."""

    def __init__(self, trace: Trace, ledgers: list[Ledger]) -> None:
        self.trace, self.ledgers = trace, ledgers
        self.steps = sum(each.steps for each in ledgers)
        self.lost_s = sum(each.lost_s for each in ledgers)
        self.busy_s = sum(each.busy_s for each in ledgers)
        self.seconds = max(self.lost_s + self.busy_s, 1e-9)
        self.host_wait_s = sum(each.host_wait_s for each in ledgers)
        self.host_busy_s = sum(each.host_busy_s for each in ledgers)
        self.on_device = 2 * sum(each.device_steps for each in ledgers) > self.steps
        self.supplies = sorted(
            (Supply(trace, each) for each in ledgers if each.steps),
            key=lambda supply: -supply.ledger.lost_s,
        )


class Supply:
    """One pipeline of a loop, with those that it reads from. Times are for a batch."""

    def __init__(self, trace: Trace, ledger: Ledger) -> None:
        self.trace, self.ledger = trace, ledger
        self.pipeline = trace.pipeline(ledger.subject)
        self.chain = trace.chain(ledger.subject)
        self.lost_s = ledger.lost_s / ledger.steps
        self.step_s = (ledger.lost_s + ledger.busy_s) / ledger.steps
        delivered = sum(each.spans for each in trace.select(ledger.subject, "next"))
        self.batches = max(delivered, ledger.steps)

    def spent(self, *kinds: str) -> float:
        """By the pipeline of the chain that spends most."""
        return max(self.trace.seconds(each, *kinds) for each in self.chain) / self.batches

    def moved(self, kind: str) -> float:
        totals = (total for each in self.chain for total in self.trace.select(each, kind))
        return sum(total.bytes for total in totals) / self.batches

    def pace(self, subject: int, *kinds: str) -> float:
        """How often that work could give a batch, shared as it is among threads or workers."""
        pipeline = self.trace.pipeline(subject)
        by_track: dict[int, float] = defaultdict(float)
        for each in self.trace.select(subject, *kinds):
            by_track[each.track] += each.settled_s
        seconds = max(by_track.values(), default=0)
        if pipeline.runs_in in ("loop", "thread", "process"):  # epochs may have threads apart
            hands = 1 if pipeline.runs_in == "loop" else max(pipeline.workers, 1)
            seconds = max(seconds, sum(by_track.values()) / hands)
        return seconds / self.batches

    @cached_property
    def source_pace(self) -> float | None:
        """None if the batches are made where the profile cannot see."""
        return max(self.pace(each, *MAKING) for each in self.chain) or None

    @cached_property
    def copy_pace(self) -> float:
        return max(self.pace(each, "host copy") for each in self.chain)

    @cached_property
    def link_pace(self) -> float:
        return self.spent("upload", "staging")

    @cached_property
    def maker_subject(self) -> int:
        """The innermost pipeline of the chain that takes most of the time of those around it."""
        trace, subject = self.trace, self.chain[0]
        for source in self.chain[1:]:
            own = trace.seconds(subject, *MAKING) or trace.seconds(subject, "next", "inner next")
            if 2 * trace.seconds(source, "inner next") < own:
                break
            subject = source
        return subject

    @property
    def maker(self) -> Pipeline:
        return self.trace.pipeline(self.maker_subject)

    @cached_property
    def excess_at_starts_s(self) -> float:
        """What epochs' first steps lost beyond what the others do, over the whole run."""
        ledger = self.ledger
        others = ledger.steps - ledger.epoch_starts
        usual = (ledger.lost_s - ledger.lost_at_starts_s) / others if others else 0
        return max(0, ledger.lost_at_starts_s - usual * ledger.epoch_starts)

    def slowest_worker(self) -> tuple[str, float, float] | None:
        """Its name, its time for a batch, and the median of the others'."""
        if self.maker.workers < 2:
            return None
        means: dict[int, float] = defaultdict(float)
        for each in self.trace.select(self.maker_subject, "source", "collate"):
            if each.spans >= FEWEST_WORKER_BATCHES:
                means[each.track] += each.settled_s / each.spans
        if len(means) < 2:
            return None
        track = max(means, key=means.__getitem__)
        number = track - _native.FIRST_WORKER_TRACK
        name = f"Worker {number}" if number >= 0 else f"Thread {track}"
        return name, means.pop(track), statistics.median(means.values())
