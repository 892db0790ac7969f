"""Turns timings into the figures and verdicts that are printed and saved, as plain JSON."""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from forebay._tools import gpus

from . import machine
from .model import DROP_IN, FOREBAY, MB, Case, Result, Results, Target, Workload, best, within

Record = dict[str, Any]

FORMAT = 1
RESAMPLES = 100


def of_run(workloads: Sequence[Workload], repeats: int) -> Record:
    described = machine.describe(workloads)
    return {"format": FORMAT, "machine": described, "repeats": repeats, "workloads": {}}


def of_case(case: Case, results: Results, failures: Mapping[str, str]) -> Record:
    simulated = case.on_gpu and gpus.are_simulated()
    ours = next(iter(_our_best(results).values()), None) if case.is_alike else None
    roles = {each.name: each.role for each in case.contenders}
    absent = [each for each in case.contenders if each.name not in {*results, *failures}]
    return {
        "title": case.title,
        "simulated": simulated,
        "contenders": [
            {"name": name, **_figures(case, roles[name], result, ours)}
            for name, result in results.items()
        ],
        "failed": dict(failures),
        "skipped": {each.name: each.missing() for each in absent if each.missing()},
        "targets": [_judge(target, results, simulated) for target in case.targets],
        "losses": list(_losses(roles, results)) if case.is_alike and not simulated else [],
    }


def _our_best(results: Results) -> dict[str, Result]:
    found = {}
    for name in (FOREBAY, DROP_IN):
        with suppress(KeyError):
            found[name] = best(results, name)
    return found


def _figures(case: Case, role: str, result: Result, ours: Result | None) -> Record:
    """None for what the case cannot tell."""
    shows_serial = case.shows_serial and role == "ours"  # a peer's serial threads are not known
    return {
        "role": role,
        "ms": result.seconds * 1e3,
        "runs_ms": [timing.seconds * 1e3 for timing in result.timings],
        "against_forebay": result.against(ours) if ours else None,
        "cpu_ms": result.median(lambda t: t.cpu_s) * 1e3,
        "serial_ms": result.median(lambda t: t.serial_s) * 1e3 if shows_serial else None,
        "peak_mb": None if case.is_paired else max(result.peak_bytes, 0) / MB,
        "waiting": result.median(lambda t: t.wait_fraction) if case.step else None,
        "passes_references": result.passes_references,
    }


def _judge(target: Target, results: Results, simulated: bool) -> Record:
    record = {key: getattr(target, key) for key in ("label", "goal", "unit", "at_least")}
    try:
        value = target.measure(results)
    except KeyError:
        return record | {"value": None, "verdict": "not measured"}
    if simulated:
        return record | {"value": None, "verdict": "not judged, since the times are simulated"}
    ends = _interval(target, results)
    return record | {
        "value": value,
        "interval": ends,
        "verdict": "met" if target.is_met_by(value) else "missed",
        "within_noise": target.is_met_by(ends[0]) != target.is_met_by(ends[1]),
    }


def _interval(target: Target, results: Results) -> tuple[float, float]:
    """Holds nine in ten of the values that resampling the rounds gives."""
    rounds = range(min(len(each.timings) for each in results.values()))
    generator, values = random.Random(0), []
    for _ in range(RESAMPLES):
        picks = generator.choices(rounds, k=len(rounds))
        resampled = {
            name: dataclasses.replace(each, timings=[each.timings[pick] for pick in picks])
            for name, each in results.items()
        }
        values.append(target.measure(resampled))
    values.sort()
    return values[RESAMPLES // 20], values[-1 - RESAMPLES // 20]


def _losses(roles: Mapping[str, str], results: Results) -> Iterator[Record]:
    """Each peer that beats Forebay, or the drop-in, at its best settings."""
    for ours in _our_best(results):
        for peer, result in results.items():
            pair = {ours: best(results, ours), peer: result}
            if roles[peer] == "peer" and pair[ours].against(result) > 1:
                judged = _judge(within(1, peer, ours), pair, simulated=False)
                yield {
                    "ours": ours,
                    "peer": peer,
                    "ratio": judged["value"],
                    "within_noise": judged["within_noise"],
                    "passes_references": result.passes_references,
                }
