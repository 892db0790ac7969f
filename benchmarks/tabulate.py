"""Puts saved results into rows of text, for the terminal and for the docs. A header comes first."""

import math
from collections.abc import Callable, Iterator

from .records import Record

Rows = list[list[str]]


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value))))}f}" if value else "0"


# By heading: the figure that a cell needs, and how it is written.
COLUMNS: dict[str, tuple[str, Callable[[Record], str]]] = {
    "ms": ("ms", lambda c: figure(c["ms"])),
    "range": ("ms", lambda c: f"{figure(min(c['runs_ms']))}-{figure(max(c['runs_ms']))}"),
    "vs Forebay": ("against_forebay", lambda c: f"{figure(c['against_forebay'])}x"),
    "CPU ms": ("cpu_ms", lambda c: figure(c["cpu_ms"])),
    "serial ms": ("serial_ms", lambda c: figure(c["serial_ms"])),
    "most cores": ("serial_ms", lambda c: figure(c["cpu_ms"] / max(c["serial_ms"], 1e-9))),
    "peak MB": ("peak_mb", lambda c: f"{c['peak_mb']:.0f}"),
    "waiting": ("waiting", lambda c: f"{c['waiting']:.1%}"),
}


def contenders(case: Record) -> Rows:
    shown = {
        heading: (key, cell)
        for heading, (key, cell) in COLUMNS.items()
        if any(each[key] is not None for each in case["contenders"])
    }
    return [["", *shown, ""]] + [
        [
            each["name"],
            *("" if each[key] is None else cell(each) for key, cell in shown.values()),
            "passes references" * each["passes_references"],
        ]
        for each in case["contenders"]
    ]


def goal(target: Record) -> str:
    return f"{'at least' if target['at_least'] else 'at most'} {target['goal']:g}{target['unit']}"


def measured(target: Record) -> str:
    return "" if target["value"] is None else figure(target["value"]) + target["unit"]


def verdict(target: Record) -> str:
    word = "MISSED" if target["verdict"] == "missed" else str(target["verdict"])
    if not target.get("within_noise"):
        return word
    return f"{word}, within the noise ({' to '.join(map(figure, target['interval']))})"


def targets(run: Record) -> Rows:
    return [["Case", "Target", "Measured", "Goal", ""]] + [
        [title, each["label"], measured(each), goal(each), verdict(each)]
        for title, case in cases(run)
        for each in case["targets"]
    ]


def losses(run: Record) -> Rows:
    rows = [["Case", "Ours", "Faster peer", "By", ""]]
    for title, case in cases(run):
        for each in case["losses"]:
            notes = ["it passes references"] * each["passes_references"]
            notes += ["within the noise"] * each["within_noise"]
            by = f"{figure(each['ratio'])}x"
            rows.append([title, each["ours"], each["peer"], by, "; ".join(notes)])
    return rows


def cases(run: Record) -> Iterator[tuple[str, Record]]:
    for name, workload in run["workloads"].items():
        for case in workload["cases"]:
            yield f"{name}: {case['title']}", case
