"""The process that measures one contender. It answers each line of input with a line of JSON."""

import dataclasses
import importlib
import json
import math
import os
import resource
import sys
import time
import zlib
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from forebay import memory_stats

from . import gpu, processes
from .model import NOTED, Case, Contender, Timing, load_workload

CHECKED_BATCHES = 8
FILLING_S = 0.1  # for workers to get ahead
SPARE_BATCHES = 4  # follow the timed ones, so that the source is still at work when the clock stops


class Meter:
    def __init__(self, case: Case, contender: Contender) -> None:
        for module in contender.needs:
            importlib.import_module(module)
        share = gpu.share_of(case, contender) if case.on_gpu else contender.share
        self._case = dataclasses.replace(
            case, batches=math.ceil(case.batches * share), warm_up=math.ceil(case.warm_up * share)
        )
        self._deliver = contender.deliver
        self._inputs = case.make_inputs()
        with suppress(OSError):  # forgets the peak that making the inputs caused
            Path("/proc/self/clear_refs").write_text("5")
        self._baseline = processes.read_size("self/status", "VmRSS")
        self._family_baseline = processes.family_bytes()
        self._family_peak = 0  # of a contender that has worker processes

    def check(self) -> dict[str, Any]:
        """Describes the first batches. It reads slowly, which also fills every queue."""
        fingerprints, passes_references = [], False
        for batch in self._deliver(self._inputs, 1 if self._case.is_huge else CHECKED_BATCHES):
            parts = batch if isinstance(batch, tuple | list) else [batch]
            parts = [part.cpu() if getattr(part, "is_cuda", False) else part for part in parts]
            leaves = [np.asarray(part) for part in parts if not isinstance(part, dict)]
            is_genuine = self._case.is_genuine
            if is_genuine and not is_genuine(self._inputs, leaves):
                raise RuntimeError("it delivered samples that are not the dataset's")
            for leaf in leaves:
                checksum = zlib.crc32(np.ascontiguousarray(leaf).data)
                content = f"({len(leaf)}, ...)" if is_genuine else f"{leaf.shape} {checksum:08x}"
                fingerprints.append(leaf.dtype.str + content)
                passes_references |= any(np.may_share_memory(leaf, x) for x in self._inputs)
            if processes.workers():
                time.sleep(FILLING_S)
                used = processes.family_bytes() - self._family_baseline
                self._family_peak = max(self._family_peak, used)
        return {"fingerprints": fingerprints, "passes_references": passes_references}

    def time(self) -> dict[str, Any]:
        case, step = self._case, self._case.step
        settle = gpu.settle if case.on_gpu else lambda: None
        count = case.warm_up + case.batches + (0 if case.is_huge else SPARE_BATCHES)
        start = _Reading.take()
        batches = iter(self._deliver(self._inputs, count))
        for batch in islice(batches, case.warm_up):
            if step:
                step(batch)
        if case.warm_up:
            settle()
            start = _Reading.take()

        delivered, step_s = 0, 0.0
        for batch in islice(batches, case.batches):
            delivered += 1
            if step:
                arrived = time.perf_counter()
                step(batch)
                step_s += time.perf_counter() - arrived
        settle()
        seconds = time.perf_counter() - start.clock_s
        end = _Reading.take()

        if delivered != case.batches:
            raise RuntimeError(f"it delivered {delivered} of {case.batches} timed batches")
        batch = None
        deque(batches, maxlen=0)  # ends its threads before the next contender runs
        timing = Timing(
            seconds=seconds / delivered,
            cpu_s=(end.cpu_s - start.cpu_s) / delivered,
            wait_fraction=1 - step_s / seconds,
            page_faults=(end.page_faults - start.page_faults) / delivered,
            host_allocations=end.host_allocations - start.host_allocations,
            peak_bytes=self._family_peak
            or processes.read_size("self/status", "VmHWM") - self._baseline,
            noted=NOTED,
        )
        return dataclasses.asdict(timing)


@dataclasses.dataclass(frozen=True)
class _Reading:
    cpu_s: float
    page_faults: int
    host_allocations: int
    clock_s: float

    @staticmethod
    def take() -> "_Reading":
        return _Reading(
            time.process_time() + processes.workers_cpu_s(),
            resource.getrusage(resource.RUSAGE_SELF).ru_minflt,
            memory_stats()["host_allocations"],
            time.perf_counter(),
        )


def _serve(module: str, case_index: str, contender_index: str, folder: str | None = None) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # frameworks print
    case = load_workload(module, folder).cases[int(case_index)]
    meter = Meter(case, case.contenders[int(contender_index)])
    for request in sys.stdin:
        answer = {"check": meter.check, "time": meter.time}[request.strip()]()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    try:
        _serve(*sys.argv[1:])
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()
        os._exit(1)  # a failed contender's threads may never end
