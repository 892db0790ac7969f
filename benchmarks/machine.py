"""Describes the machine and the peers that a run had."""

import importlib.metadata
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from forebay import __version__

from .model import Workload, cpus, package_of

DISTRIBUTIONS = {"PIL": ("pillow",), "nvidia.dali": ("nvidia-dali-cuda130", "nvidia-dali-cuda120")}


def describe(workloads: Sequence[Workload]) -> list[str]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    software = [f"forebay {__version__}", f"Python {platform.python_version()}"]
    return [
        f"{_processor()}, {cpus()} CPUs, {memory / 2**30:.0f} GiB",
        f"Linux {platform.release()}, huge pages {_huge_pages()}, load {os.getloadavg()[0]:.1f}",
        ", ".join(software + _versions(workloads)),
    ]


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
        for distribution in DISTRIBUTIONS.get(package, (package, f"{package}-cpu")):
            with suppress(importlib.metadata.PackageNotFoundError):
                versions.append(f"{distribution} {importlib.metadata.version(distribution)}")
    return versions
