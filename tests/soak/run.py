"""Runs every pipeline under disturbances, and fails on a wrong byte, a hang, an orphan or a leak.

This process only supervises; the runners do the work, side by side. See docs/soak.md.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import family
import journal
import plan
import report

HERE = Path(__file__).resolve().parent
STANDIN = HERE.parents[1] / "build/dev/standin/libcuda.so.1"
QUIET = {"NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# Free memory that would pass for growth: in malloc's other arenas, and in TensorFlow's oneDNN pool.
NO_HOARDS = {"MALLOC_ARENA_MAX": "1", "TF_ENABLE_ONEDNN_OPTS": "0"}


class Runner:
    def __init__(self, name, pipelines, seed, deadline, folder):
        self.name, self.pipelines = name, pipelines
        folder.mkdir()
        self.journal = journal.Reader(folder / "journal")
        environment = os.environ | QUIET | ONE_THREAD | NO_HOARDS
        if name in plan.ON_STANDIN:
            environment["LD_PRELOAD"] = str(STANDIN)
            environment.pop("CUDA_VISIBLE_DEVICES", None)
        else:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        arguments = map(str, (HERE / "runner.py", name, seed, deadline, folder, *pipelines))
        self.process = subprocess.Popen(
            [sys.executable, *arguments], env=environment, start_new_session=True
        )
        self._heard = time.monotonic()

    def problem(self):
        status = self.process.poll()
        if self.journal.catch_up():
            self._heard = time.monotonic()
        if status is None and time.monotonic() - self._heard > plan.HANG_S:
            dump_stacks([self.process.pid, *family.descendants(self.process.pid)])
            return self._blame(f"hung for {plan.HANG_S} s")
        return self._blame(f"ended with status {status}") if status else None

    def _blame(self, what):
        if self.journal.round is None:
            return f"{self.name} {what}, outside any round"
        pipeline, seed = self.journal.round
        return (
            f"{self.name} {what}, in this round:\n"
            f"  python tests/soak/run.py --seconds 0 --seed {seed} --only {self.name}/{pipeline}"
        )


def dump_stacks(pids):
    for pid in pids:
        print(family.describe(pid), file=sys.stderr, flush=True)
        family.send(pid, signal.SIGUSR1)
        time.sleep(1)


def supervise(runners, is_replay):
    """The first problem, or None."""
    while True:
        have_ended = all(runner.process.poll() is not None for runner in runners)
        for runner in runners:
            if problem := runner.problem():
                return problem
        if have_ended:
            break
        time.sleep(0.2)
    if orphans := family.orphans():
        dump_stacks(orphans)
        return f"orphans were left: {orphans}"
    for runner in [] if is_replay else runners:
        if missing := plan.required(runner.name, runner.pipelines) - set(+runner.journal.counts):
            return f"in {runner.name}, these never happened: {', '.join(sorted(missing))}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="0 runs a single round")
    parser.add_argument("--seed", type=int, default=0, help="of the first round; the next add 1")
    parser.add_argument("--only", metavar="NAME", help="a runner, a pipeline, or runner/pipeline")
    options = parser.parse_args()
    chosen = plan.select(options.only, options.seconds)
    if not chosen:
        names = sorted({name for each in plan.PIPELINES.values() for name in each})
        parser.error(f"--only takes {', '.join([*plan.PIPELINES, *names])}, or runner/pipeline.")
    if plan.ON_STANDIN & chosen.keys() and not STANDIN.exists():
        parser.error(f"{STANDIN} is missing. Run `make build`.")

    family.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    start = time.monotonic()
    deadline = start + options.seconds if options.seconds else 0
    with tempfile.TemporaryDirectory(prefix="forebay-soak-") as folder:
        try:
            runners = [
                Runner(name, pipelines, options.seed, deadline, Path(folder, name))
                for name, pipelines in chosen.items()
            ]
            problem = supervise(runners, is_replay=not deadline)
        finally:
            for pid in family.descendants(os.getpid()):
                family.send(pid, signal.SIGKILL)
            family.orphans()
    print(report.table({runner.name: runner.journal for runner in runners}))
    verdict = f"FAILED: {problem}" if problem else "passed"
    print(f"\nAfter {time.monotonic() - start:.0f} s from seed {options.seed}, the soak {verdict}")
    return 1 if problem else 0


if __name__ == "__main__":
    sys.exit(main())
