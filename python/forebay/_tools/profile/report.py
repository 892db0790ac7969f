"""The verdict."""

import textwrap
from dataclasses import dataclass, field
from typing import Literal

from . import causes
from .causes import Cause
from .loop import Loop, Supply, ledgers_of_the_loop
from .trace import MAKING, Trace
from .words import count, duration, share, size, times

WIDTH = 100
EMPTY_STEP_S = 20e-6
MAX_LISTED = 4  # of a loop's pipelines, those that it waits for most
STAGES = (*MAKING, "host copy", "staging", "upload", "hand-over")

Bottleneck = Literal["source", "transfer", "compute"]


@dataclass(frozen=True, repr=False)
class Report:
    """Why the device waits, and what would help. It prints as a few paragraphs.

    Attributes:
        bottleneck: "source", "transfer" or "compute". None if there were too few steps to tell.
        wait_fraction: The share of the steady state in which the device waited for a batch.
        possible_speedup: The most that a perfect pipeline could gain, as a factor.
        steps: How many steps the steady state has.
        startup_s: The time before it, which the other figures leave out.
    """

    bottleneck: Bottleneck | None
    wait_fraction: float
    possible_speedup: float
    steps: int
    startup_s: float
    _headline: str = field(kw_only=True)
    _summary: str = field(kw_only=True)
    _causes: tuple[Cause, ...] = field(default=(), kw_only=True)
    _facts: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)
    _notes: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def causes(self) -> tuple[str, ...]:
        """What was recognised, the weightiest first. The manual lists the names."""
        return tuple(cause.name for cause in self._causes)

    def __repr__(self) -> str:
        width = max((len(label) for label, _ in self._facts), default=0)
        paragraphs = [
            _wrap(f"{self._headline}. {self._summary}"),
            *(_wrap(f"{each.title}. {each.advice}", "* ") for each in self._causes),
            "\n".join(_wrap(text, f"  {label:{width}}  ") for label, text in self._facts),
            *map(_wrap, self._notes),
        ]
        return "\n\n".join(filter(None, paragraphs))


def _wrap(text: str, lead: str = "") -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def judge(trace: Trace) -> Report:
    ledgers = ledgers_of_the_loop(trace)
    if not ledgers:
        return _too_short(trace)
    loop = Loop(trace, ledgers)
    gil_s = causes.lost_to_the_gil(loop)
    waiting = loop.lost_s / loop.seconds
    speedup = loop.seconds / max(loop.busy_s - gil_s, 1e-9)
    bottleneck: Bottleneck = "source"
    if waiting < causes.NEGLIGIBLE and not gil_s:
        bottleneck = "compute"
    elif loop.lost_s > gil_s and causes.waits_for_transfer(loop.supplies[0]):
        bottleneck = "transfer"

    summary = f"The {'GPU' if loop.on_device else 'loop'} waits for batches {share(waiting)} of "
    summary += "the time"
    if gil_s:
        summary += f", and loses about {share(gil_s / loop.seconds)} to the GIL"
    summary += f". A perfect pipeline would make it at most {times(speedup)} as fast."
    return Report(
        bottleneck,
        waiting,
        speedup,
        loop.steps,
        sum(each.startup_s for each in ledgers),
        _headline=f"{_rank(trace)}{_HEADLINES[bottleneck]}",
        _summary=summary,
        _causes=tuple(causes.find(loop, bottleneck, gil_s)),
        _facts=tuple(
            fact for supply in loop.supplies[:MAX_LISTED] for fact in _facts(loop, supply)
        ),
        _notes=tuple(_notes(loop)),
    )


_HEADLINES = {
    "source": "The source is the bottleneck",
    "transfer": "The transfer is the bottleneck",
    "compute": "Compute is the bottleneck",
}


def _rank(trace: Trace) -> str:
    return f"Rank {trace.rank} of {trace.world_size}: " if trace.world_size > 1 else ""


def _too_short(trace: Trace) -> Report:
    batches = sum(each.spans for each in trace.totals if each.kind == "next")
    if batches:
        summary = (
            f"Only {count(batches, 'batch')} came while the profile ran, and a pipeline's first "
            "step is start-up. Profile ten steps or more."
        )
    else:
        summary = (
            "No batch came while the profile ran. Run the loop inside it, and wrap a loader that "
            "is not Forebay's in forebay.watch."
        )
    startup_s = sum(each.startup_s for each in trace.ledgers)
    headline = f"{_rank(trace)}There is no verdict"
    return Report(None, 0.0, 1.0, 0, startup_s, _headline=headline, _summary=summary)


def _facts(loop: Loop, supply: Supply) -> list[tuple[str, str]]:
    ledger, steps = supply.ledger, supply.ledger.steps
    steady = (
        f"{count(steps, 'step')} of {duration(supply.step_s)}: {duration(supply.lost_s)} waiting, "
        f"{duration(ledger.busy_s / steps)} working"
    )
    if loop.on_device:
        steady += f", by the GPU's clock. The host waits {duration(ledger.host_wait_s / steps)}"
    stages = [f"{kind} {duration(spent)}" for kind in STAGES if (spent := supply.spent(kind))]
    if total := sum(leaf.bytes for leaf in supply.pipeline.leaves):
        stages.insert(0, size(total))
    facts = [
        ("Pipeline", ", reading ".join(loop.trace.pipeline(each).name for each in supply.chain)),
        ("Steady state", steady),
        (
            "Start-up",
            f"{duration(ledger.startup_s)}, {duration(ledger.startup_wait_s)} of it waiting",
        ),
        ("Each batch", ", ".join(stages)),
    ]
    return [fact for fact in facts if fact[1]]


def _notes(loop: Loop) -> list[str]:
    trace, notes = loop.trace, []
    places = {leaf.place for supply in loop.supplies for leaf in supply.pipeline.leaves}
    if places - {"host"} and not loop.on_device:
        notes.append(
            "These are the host's times, since the device's stream could not be timed. A host that "
            "runs ahead may wait while the device is busy, so the loss may be smaller than it says."
        )
    if loop.ledgers[0].track != trace.home:
        notes.append(
            "This loop is on another thread than the one that started the profile. If that only "
            "passes batches on, wrap what the training loop reads in forebay.watch."
        )
    if (crowded_s := causes.lost_to_crowding(loop)) > 0:
        notes.append(
            "The loop seldom sleeps, yet was off the processor for "
            f"{share(crowded_s / loop.seconds)} of the time, which counts as working. If the "
            "source takes its core, more cores or a cheaper source would still help."
        )
    if loop.busy_s < EMPTY_STEP_S * loop.steps:
        notes.append("The loop does next to nothing with its batches, so any wait looks large.")
    stalled = sum(
        x.seconds
        for x in trace.totals
        if x.kind == "wait for a readback" and x.track == loop.ledgers[0].track
    )
    if stalled >= 2 * causes.NEGLIGIBLE * loop.seconds:
        notes.append(
            f"The loop waited {duration(stalled)} for readbacks, which counts as working. Their "
            "then() would let it run ahead."
        )
    if (unlisted := len(loop.supplies) - MAX_LISTED) > 0:
        notes.append(f"The verdict includes {count(unlisted, 'more pipeline')}, with less waiting.")
    if trace.uncounted:
        notes.append(
            f"There were too many threads and pipelines, so {count(trace.uncounted, 'span')} "
            "went uncounted."
        )
    return notes
