"""The harness behind `forebay bench`, imported as `forebay._benchmarks`. See docs/benchmarks.md."""

from .model import Workload, find_workloads
from .runner import run

__all__ = ["Workload", "find_workloads", "run"]
