"""Prints what was measured, as plain text."""

import importlib.metadata
import math
import os
import platform
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from forebay import __version__, _gpus

from .model import DROP_IN, FOREBAY, MB, Case, Results, Target, Workload, best, package_of

DISTRIBUTIONS = {"PIL": "pillow", "nvidia.dali": "nvidia-dali-cuda130"}
LEGEND = """\
Times are ms a batch: the median and range of {repeats} interleaved run(s). Batches are delivered on
the host, unless a table names a GPU.
"vs Forebay" is a contender's time over Forebay's: under 1, it is the faster."""


def print_header(workloads: Sequence[Workload], repeats: int) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    print(f"{_processor()}, {len(os.sched_getaffinity(0))} CPUs, {memory / 2**30:.0f} GiB")
    print(f"Linux {platform.release()}, huge pages {_huge_pages()}, load {os.getloadavg()[0]:.1f}")
    print(
        f"forebay {__version__}, Python {platform.python_version()}",
        *_versions(workloads),
        sep=", ",
    )
    print(LEGEND.format(repeats=repeats))


def print_title(workload: Workload, case: Case) -> None:
    print(f"\n{workload.name}: {case.title} ({case.batches} batches a run)", flush=True)
    if case.on_gpu and (gpus := _gpus.visible()):
        print(f"  on {gpus[0]['name']}" + f" ({_gpus.SIMULATED})" * _gpus.are_simulated())


def print_results(case: Case, results: Results, failures: Mapping[str, str]) -> None:
    if results:
        _print_table(case, results)
    for contender in case.contenders:
        if contender.name in failures:
            reason = textwrap.indent(failures[contender.name], " " * 6).lstrip()
            print(f"  FAILED   {contender.name}: {reason}")
        elif contender.name not in results:
            print(f"  skipped  {contender.name}: needs {' and '.join(contender.missing())}")
    simulated = case.on_gpu and _gpus.are_simulated()
    for target in case.targets:
        print(f"  target   {target.label}: {_judge(target, results, simulated)}")
    print(end="", flush=True)


def _print_table(case: Case, results: Results) -> None:
    waiting = ["waiting"] if case.step else []
    rows = [["", "ms", "range", "vs Forebay", "CPU ms", "peak MB", *waiting, ""]]
    ours = None
    for name in (DROP_IN, FOREBAY):
        with suppress(KeyError):
            ours = best(results, name)
    for name, result in results.items():
        times = [timing.seconds * 1e3 for timing in result.timings]
        waiting = [f"{result.median(lambda t: t.wait_fraction):.1%}"] if case.step else []
        rows.append(
            [
                name,
                _figure(result.seconds * 1e3),
                f"{_figure(min(times))}-{_figure(max(times))}",
                f"{_figure(result.seconds / ours.seconds)}x" if ours else "",
                _figure(result.median(lambda t: t.cpu_s) * 1e3),
                f"{max(result.peak_bytes, 0) / MB:.0f}",
                *waiting,
                "passes references" if result.passes_references else "",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures, note in rows:
        cells = map(str.rjust, figures, widths[1:])
        print("  ".join(["", name.ljust(widths[0]), *cells, note]).rstrip())


def _judge(target: Target, results: Results, simulated: bool) -> str:
    goal = f"goal {'at least' if target.at_least else 'at most'} {target.goal:g}{target.unit}"
    try:
        value = target.measure(results)
    except KeyError:
        return f"not measured ({goal})"
    if simulated:
        return f"not judged, since the times are simulated ({goal})"
    return (
        f"{_figure(value)}{target.unit} ({goal}) {'met' if target.is_met_by(value) else 'MISSED'}"
    )


def _figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _huge_pages() -> str:
    with suppress(OSError):
        choices = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
        return choices.partition("[")[2].partition("]")[0]
    return "unavailable"


def _versions(workloads: Sequence[Workload]) -> list[str]:
    """Of the installed peers, without importing them."""
    packages = {"numpy"} | {
        package_of(module)
        for workload in workloads
        for case in workload.cases
        for contender in case.contenders
        for module in contender.needs
    }
    versions = []
    for package in sorted(packages):
        for distribution in (DISTRIBUTIONS.get(package, package), f"{package}-cpu"):
            with suppress(importlib.metadata.PackageNotFoundError):
                versions.append(f"{distribution} {importlib.metadata.version(distribution)}")
    return versions
