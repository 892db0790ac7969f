"""One process's loop of rounds. `run.py` starts it."""

import faulthandler
import gc
import itertools
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import family
import journal
import plan
from gauges import Gauges

WARM_UP = 0.25  # of the run, and until everything has happened once
RESTS_APART_S = 120
MAX_EXTRA_ROUNDS = 1000  # played past the time, for what has not happened yet
LAST_REST_S = 4  # left for the last measurement and the exit


def live_long(stage, rounds, pipelines, deadline):
    gauges, counts = Gauges(stage), Counter()
    required = plan.required(stage.runner, pipelines)

    def play(until, at_least):
        for number in itertools.count():
            if number >= at_least and time.monotonic() >= until:
                return
            counts.update(stage.play(*next(rounds)))

    play(time.monotonic() + WARM_UP * (deadline - time.monotonic()), len(pipelines))
    for _ in range(MAX_EXTRA_ROUNDS):
        if required <= counts.keys():
            break
        play(0, 1)
    gauges.rest()
    while True:
        play(min(time.monotonic() + RESTS_APART_S, deadline - LAST_REST_S), len(pipelines))
        gauges.rest()
        if time.monotonic() >= deadline - LAST_REST_S:
            return


def die_often(stage, rounds, deadline):
    """Plays each round in a fork of this process, which has its imports and has not used CUDA."""
    family.adopt_orphans()
    told, overtime = journal.Reader(stage.journal), 0
    while overtime < MAX_EXTRA_ROUNDS:
        this_round, killings = next(rounds), told.counts["killed midway"]
        if (child := os.fork()) == 0:
            stage.play(*this_round)
            sys.exit()  # through the whole of the interpreter's exit
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        told.catch_up()
        expected = -signal.SIGKILL if told.counts["killed midway"] > killings else 0
        assert status == expected, f"the round's process ended with status {status}"
        orphans = family.orphans()
        assert not orphans, f"orphans were left: {list(map(family.describe, orphans))}"
        if time.monotonic() >= deadline - LAST_REST_S:
            if not deadline or set(plan.DEATHS) <= told.counts.keys():
                return
            overtime += 1


def main(runner, seed, deadline, folder, *pipelines):
    family.die_with_parent()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    from stage import Stage  # not at the top, since spawned workers import this file

    stage, deadline = Stage(runner, Path(folder)), float(deadline)
    rounds = ((pipelines[each % len(pipelines)], each) for each in itertools.count(int(seed)))
    gc.collect()
    gc.freeze()  # the imports, which would make every collection slow
    if runner == "mortal":
        die_often(stage, rounds, deadline)
    elif deadline:
        live_long(stage, rounds, list(pipelines), deadline)
    else:
        gauges = Gauges(stage)
        stage.play(*next(rounds))
        gauges.rest()


if __name__ == "__main__":
    main(*sys.argv[1:])
