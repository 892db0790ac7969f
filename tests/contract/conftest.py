import gc
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import eventually
from watching import Added, Gate


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("contract")


@pytest.fixture(autouse=True)
def added(folder, monkeypatch):
    """What the test has started. It runs without the garbage collector, and must leave nothing."""
    monkeypatch.chdir(folder)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()
    gc.freeze()  # so a collection looks only at the test's own objects
    try:
        yield (added := Added())
        eventually(lambda: gc.collect() >= 0 and not added.all())
    finally:
        gc.unfreeze()
        gc.enable()
        signal.signal(signal.SIGINT, handler)


@pytest.fixture
def gate(added):
    """Holds sample 1 back."""
    yield (gate := Gate(at=1))
    gate.open()
    eventually(lambda: gc.collect() >= 0 and not added.workers())
    gate.close()


@pytest.fixture(scope="module")
def run_program(folder):
    """Runs one of `programs` in a process of its own, in silence. Returns what it printed."""

    start = f"import sys; sys.path[:] = {sys.path}; import programs; programs.serve()"
    with subprocess.Popen(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", start],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=folder,
    ) as server:

        def run(name, cases, *arguments, status=0):
            print(json.dumps([name, list(map(str, cases)), *arguments]), file=server.stdin)
            server.stdin.flush()
            found = int(server.stdout.readline())
            output, errors = (Path(folder, each).read_text() for each in ("stdout", "stderr"))
            assert (found, errors) == (status, ""), output + errors
            return output

        yield run
