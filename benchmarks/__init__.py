"""The harness behind `forebay bench`. See docs/benchmarks.md."""

from .model import Workload, find_workloads, load_workload
from .runner import run

__all__ = ["Workload", "find_workloads", "load_workload", "run"]
