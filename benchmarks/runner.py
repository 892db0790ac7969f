"""Gives each contender a process of its own, and lets them run in turn."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from forebay import _gpus

from . import report
from .model import FOLDER_VARIABLE, Result, Timing, Workload

# Keeps the peers quiet and off the network, and on the CPU unless the case is for a GPU.
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
ENVIRONMENT = {
    "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false",
    "JAX_PLATFORMS": "cpu",
    "NO_GCE_CHECK": "true",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TPU_SKIP_MDS_QUERY": "1",
}
PATIENCE_S = 600  # for one answer
EXIT_PATIENCE_S = 5
LOG_LINES_SHOWN = 6


class ContenderError(Exception):
    pass


def run(workloads: Sequence[Workload], repeats: int) -> bool:
    """Prints the report. False if a contender failed or delivered other data; targets only show."""
    report.print_header(workloads, repeats)
    sound = True
    for workload in workloads:
        for index, case in enumerate(workload.cases):
            report.print_title(workload, case)
            if case.on_gpu and not _gpus.visible():
                print("  skipped  it needs an NVIDIA GPU; see `forebay doctor`")
                continue
            results, failures = measure(workload, index, repeats)
            report.print_results(case, results, failures)
            sound &= not failures
    return sound


def measure(
    workload: Workload, case_index: int, repeats: int
) -> tuple[dict[str, Result], dict[str, str]]:
    """Returns results and reasons for failure, by contender. Those not installed are in neither."""
    results: dict[str, Result] = {}
    failures: dict[str, str] = {}
    case = workload.cases[case_index]
    present = {index: each for index, each in enumerate(case.contenders) if not each.missing()}
    with ExitStack() as stack:
        told = (
            {FOLDER_VARIABLE: stack.enter_context(case.files())} if case.files and present else {}
        )
        workers = {
            contender.name: stack.enter_context(_start(workload, case_index, index, told))
            for index, contender in present.items()
        }
        reference: tuple[str, list[str]] | None = None
        for name, worker in workers.items():
            try:
                seen = worker.ask("check")
            except ContenderError as error:
                failures[name] = str(error)
                continue
            reference = reference or (name, seen["fingerprints"])
            if seen["fingerprints"] == reference[1]:
                results[name] = Result(seen["passes_references"])
            else:
                failures[name] = f"its data differs from that of {reference[0]}"

        for repeat in range(repeats * case.runs):
            for name in list(results)[:: -1 if repeat % 2 else 1]:
                try:
                    results[name].timings.append(Timing(**workers[name].ask("time")))
                except ContenderError as error:
                    failures[name] = str(error)
                    del results[name]
    return results, failures


class _Worker:
    def __init__(self, process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._process, self._log = process, log
        self._requests, self._answers = process.stdin, process.stdout

    def ask(self, request: str) -> Any:
        with suppress(BrokenPipeError):
            self._requests.write(f"{request}\n".encode())
        # Its children may hold the pipe open after its death, so look at the process too.
        for _ in range(PATIENCE_S):
            if select.select([self._answers], [], [], 1)[0]:
                if answer := self._answers.readline():
                    return json.loads(answer)
                break
            if self._process.poll() is not None:
                break
        else:
            self.kill()
            raise ContenderError(f"it gave no answer in {PATIENCE_S} s")
        self.finish()
        self.kill()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        raise ContenderError(
            "\n".join([f"it ended with status {self._process.wait()}", *last_words])
        )

    def finish(self) -> None:
        self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_PATIENCE_S)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


@contextmanager
def _start(
    workload: Workload, case_index: int, contender_index: int, variables: dict[str, str]
) -> Iterator[_Worker]:
    arguments = [workload.module, str(case_index), str(contender_index)]
    arguments += [workload.folder] if workload.folder else []
    hidden = {} if workload.cases[case_index].on_gpu else NO_GPUS
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | ENVIRONMENT | hidden | variables,
            start_new_session=True,  # Ctrl-C reaches only the runner, which ends the whole group
        ) as process,
    ):
        worker = _Worker(process, log)
        try:
            yield worker
            worker.finish()
        finally:
            worker.kill()
