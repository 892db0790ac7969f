"""Runs commands side by side, and ends those that outlast their time."""

import os
import re
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

POLL_S = 0.05
STOP_TIMEOUT_S = 4  # after Ctrl-C, on which tests print where they were and benchmarks tidy up

Status = Literal["passed", "FAILED", "UNFINISHED", "not run"]


@dataclass
class Result:
    name: str
    status: Status
    detail: str = ""
    output: str = ""  # what the report shows
    seconds: float = 0
    exit_status: int | None = None  # unless it was stopped
    not_run: list[str] = field(default_factory=list)  # of what it consists of, each with the reason


@dataclass(frozen=True)
class Part:
    """One command, and one row of the report."""

    name: str
    command: Sequence[str]
    needs: Sequence[str] = ()  # modules
    interpret: Callable[[Result], None] = lambda _: None  # amends what the exit status says
    variables: Mapping[str, str] = field(default_factory=dict)
    timeout_s: float = float("inf")


class Runner:
    def __init__(self, cwd: Path, logs: Path, environment: Mapping[str, str]) -> None:
        self.cwd, self.logs, self.environment = cwd, logs, environment
        self.interrupted = False  # a signal handler may set it, which ends every part

    def run(self, parts: Sequence[Part], seconds: float, jobs: int) -> Iterator[Result]:
        """Runs `jobs` parts at a time, all within `seconds`, and yields each result as it comes."""
        deadline, waiting = time.monotonic() + seconds, deque(parts)
        running: list[_Process] = []
        try:
            while waiting or running:
                reason = "interrupted" if self.interrupted else "out of time"
                is_over = self.interrupted or time.monotonic() >= deadline
                while waiting and is_over:
                    yield Result(waiting.popleft().name, "UNFINISHED", f"{reason} before it began")
                while waiting and len(running) < jobs:
                    running.append(_Process(waiting.popleft(), self))
                time.sleep(POLL_S)
                for process in list(running):
                    if result := process.poll(is_over, reason):
                        running.remove(process)
                        yield result
        finally:
            for process in running:
                process.send(signal.SIGKILL)


class _Process:
    """Its output goes to a file, since a pipe would stay open in any child that it left behind."""

    def __init__(self, part: Part, runner: Runner) -> None:
        self._part, self._started = part, time.monotonic()
        self._stopped: float | None = None
        self._log = runner.logs / f"{file_name(part.name)}.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                part.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=runner.cwd,
                env={**runner.environment, **part.variables},
                start_new_session=True,
            )

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def poll(self, must_stop: bool, reason: str) -> Result | None:
        status, seconds = self._process.poll(), time.monotonic() - self._started
        if status is None:
            if self._stopped is None and (must_stop or seconds > self._part.timeout_s):
                self._stopped = seconds
                self.send(signal.SIGINT)
            if self._stopped is None or seconds < self._stopped + STOP_TIMEOUT_S:
                return None
        self.send(signal.SIGKILL)  # and no wait: one that is stuck in the driver cannot die
        output = self._log.read_text(errors="replace").rstrip()
        if status is None or self._stopped is not None:
            result = Result(self._part.name, "UNFINISHED", reason, output, seconds)
        elif status == 0:
            result = Result(self._part.name, "passed", "", output, seconds, status)
        else:
            detail = f"exit status {status}" if status > 0 else f"ended by signal {-status}"
            result = Result(self._part.name, "FAILED", detail, output, seconds, status)
        self._part.interpret(result)
        return result


def file_name(part_name: str) -> str:
    return re.sub(r"\W+", "-", part_name)
