"""Writes the chart and the tables of docs/benchmarks.md from what `forebay bench --json` saved.

    python tools/bench_page.py whole-run.json [rerun.json ...]
    python tools/bench_page.py --update some-workloads.json [...]

A workload in a later file replaces the one in an earlier file. With --update, the page keeps its
chart, and the tables of the workloads that are in no file.
"""

import json
import math
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from forebay._tools.benchmarks import records, tabulate
from forebay._tools.benchmarks.records import Record

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
START, END = "<!-- results: written by tools/bench_page.py -->", "<!-- end of results -->"
NO_LOSSES = "No peer was faster in any case."

FEWEST_PEERS = 4  # of a case in the chart
WIDTH, TOP, ROW, LEFT, RIGHT = 990, 84, 36, 350, 705
LEAST, MOST = 0.25, 128
GREY, BLUE, ORANGE = "#737d8c", "#2f81f7", "#d9660f"  # each can be read on white and on black


def merge(paths: Sequence[str]) -> Record:
    runs: list[Record] = [json.loads(Path(path).read_text()) for path in paths]
    for path, run in zip(paths, runs, strict=True):
        if run.get("format") != records.FORMAT:
            sys.exit(f"{path} is not from this version's `forebay bench --json`. Run that again.")
    workloads = {
        name: each | {"repeats": run["repeats"]}
        for run in runs
        for name, each in run["workloads"].items()
        if each["cases"]
    }
    return runs[0] | {"workloads": workloads}


def markdown(run: Record, chart_name: str) -> Iterator[str]:
    """Paragraphs."""
    yield f"![Each peer's time for a batch, over Forebay's]({chart_name})"
    repeats = [f"`forebay bench --repeats {run['repeats']}`"] + [
        f"{each['repeats']} repeats for `{name}`"
        for name, each in run["workloads"].items()
        if each["repeats"] != run["repeats"]
    ]
    yield _origin(run, ", with ".join(repeats))
    yield "### Targets"
    yield _table(_titled_once(tabulate.targets(run)))
    yield "### Losses"
    losses = tabulate.losses(run)
    yield _table(_titled_once(losses)) if losses[1:] else NO_LOSSES
    yield "### All figures"
    for name, workload in run["workloads"].items():
        yield from _details(name, workload)


def _origin(run: Record, command: str) -> str:
    return textwrap.fill(f"{'. '.join(run['machine'])}. From {command}.", 100)


def _details(name: str, workload: Record, *remarks: str) -> Iterator[str]:
    yield f"<details><summary><code>{name}</code></summary>"
    yield from remarks
    for case in workload["cases"]:
        yield _plain(case["title"]) + " (simulated)" * case["simulated"] + ":"
        if case["contenders"]:
            yield _table(tabulate.contenders(case))
        if absent := [*case["failed"], *case["skipped"]]:
            yield f"Not measured: {'; '.join(absent)}."
    yield "</details>"


def updated(results: str, run: Record) -> str:
    """The results that are on the page, with the run's workloads put in."""
    intro, targets, losses, figures = re.split(r"### .*", results)
    details = {
        each[1]: each[0]
        for each in re.finditer(r"(?s)<details>.*?<code>(.*?)<.*?</details>", figures)
    }
    for name, workload in run["workloads"].items():
        origin = _origin(run, f"a separate run, with {workload['repeats']} repeats")
        details[name] = "\n\n".join(_details(name, workload, origin))
    return "\n\n".join(
        [
            intro.strip(),
            "### Targets",
            _merged(targets, tabulate.targets(run), run) or "",
            "### Losses",
            _merged(losses, tabulate.losses(run), run) or NO_LOSSES,
            "### All figures",
            *(details[name] for name in sorted(details)),
        ]
    )


def _merged(table: str, rows: tabulate.Rows, run: Record) -> str | None:
    """The table, with new rows for the run's workloads. None if it has no rows then."""

    def by_workload(lines: Sequence[str]) -> Iterator[tuple[str, str]]:
        name = ""
        for line in lines:
            name = line.split("|")[1].partition(":")[0].strip() or name
            yield name, line

    header, rule, *new = _table(_titled_once(rows)).splitlines()
    kept = [
        each
        for each in by_workload(table.strip().splitlines()[2:])
        if each[0] not in run["workloads"]
    ]
    body = [line for _, line in sorted([*kept, *by_workload(new)], key=lambda each: each[0])]
    return "\n".join([header, rule, *body]) if body else None


def _plain(text: str) -> str:
    return escape(text, quote=False).replace("|", r"\|").replace("__", r"\_\_")


def _titled_once(rows: tabulate.Rows) -> tabulate.Rows:
    titles = [None, *(row[0] for row in rows)]
    return [[row[0] * (row[0] != last), *row[1:]] for row, last in zip(rows, titles, strict=False)]


def _table(rows: tabulate.Rows) -> str:
    def cell(text: str) -> str:
        return _plain(text).replace("MISSED", "**missed**")

    header, *body = (f"| {' | '.join(map(cell, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def chart(run: Record) -> Iterator[str]:
    """The lines of an SVG: a row for each case, and on it a dot for each peer."""
    rows = [
        (name, case["title"], peers)
        for name, workload in run["workloads"].items()
        for case in workload["cases"]
        if len(peers := _peers(case)) >= FEWEST_PEERS
    ]
    bottom = TOP + ROW * len(rows)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 8}" role="img" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{GREY}">'
    )
    heading = "Each peer's time for a batch, over Forebay's"
    yield f"<title>{heading}</title>"
    yield _text(8, 22, heading, 'font-size="17" font-weight="600"')
    yield _text(8, 42, "A dot is a peer at one setting. Left of the blue line, Forebay loses.")
    yield _text(RIGHT + 36, TOP - 10, "The fastest peer", 'font-weight="600"')
    for ratio in (0.25, 0.5, 2, 4, 8, 16, 32, 64, 128):
        yield _line(_x(ratio), TOP, _x(ratio), bottom, f'stroke="{GREY}" opacity=".2"')
        label = f"{ratio:g}{'+' * (ratio == MOST)}"
        yield _text(_x(ratio), TOP - 10, label, 'text-anchor="middle" font-size="12"')
    yield _line(_x(1), TOP - 4, _x(1), bottom, f'stroke="{BLUE}" stroke-width="2"')
    yield _text(_x(1), TOP - 10, "1", f'text-anchor="middle" font-weight="600" fill="{BLUE}"')
    for number, (name, title, peers) in enumerate(rows):
        yield from _row(TOP + ROW * number + ROW // 2, name, title, peers)
    yield "</svg>"


def _peers(case: Record) -> list[Record]:
    """The fastest first."""
    peers = [c for c in case["contenders"] if c["role"] == "peer" and c["against_forebay"]]
    return [] if case["simulated"] else sorted(peers, key=lambda peer: peer["against_forebay"])


def _row(y: int, name: str, title: str, peers: list[Record]) -> Iterator[str]:
    fastest, *others = peers
    ratio = fastest["against_forebay"]
    colour = BLUE if ratio >= 1 else ORANGE
    yield _text(8, y - 2, name, 'font-weight="600"')
    yield _text(8, y + 12, textwrap.shorten(title, 56, placeholder=" …"), 'font-size="11"')
    yield _line(_x(1), y, _x(ratio), y, f'stroke="{colour}" stroke-width="6" opacity=".45"')
    for peer in others:
        yield f'<circle cx="{_x(peer["against_forebay"]):.0f}" cy="{y}" r="4" opacity=".55"/>'
    yield f'<circle cx="{_x(ratio):.0f}" cy="{y}" r="6" fill="{colour}"/>'
    yield _text(
        RIGHT + 36, y - 2, f"{tabulate.figure(ratio)}x", f'font-weight="600" fill="{colour}"'
    )
    note = ", with no copy" * fastest["passes_references"]
    yield _text(RIGHT + 36, y + 12, fastest["name"] + note, 'font-size="11"')


def _x(ratio: float) -> float:
    return LEFT + (RIGHT - LEFT) * math.log(min(max(ratio, LEAST), MOST) / LEAST, MOST / LEAST)


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text, quote=False)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line x1="{x1:.0f}" y1="{y1:.0f}" x2="{x2:.0f}" y2="{y2:.0f}" {style}/>'


def write(paths: Sequence[str], page: Path = PAGE, update: bool = False) -> None:
    run, picture = merge(paths), page.with_suffix(".svg")
    before, _, rest = page.read_text().partition(START)
    results, found, after = rest.partition(END)
    if not found:
        sys.exit(f"{page} needs the lines {START} and {END} around its results.")
    if update:
        results = updated(results, run)
    else:
        picture.write_text("\n".join(chart(run)) + "\n")
        results = "\n\n".join(markdown(run, picture.name))
    page.write_text(before + "\n\n".join([START, results, END]) + after)


if __name__ == "__main__":
    files = [word for word in sys.argv[1:] if word != "--update"]
    if not files or files[0].startswith("-"):
        sys.exit(__doc__)
    write(files, update="--update" in sys.argv)
