"""A process's descendants, as /proc shows them."""

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path

from plan import STOP_TIMEOUT_S

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans():
    """Makes descendants that lose their parent this process's children, so that none can hide."""
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def die_with_parent():
    assert ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0) == 0


def _parents():
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            yield int(name), int(stat.read().rpartition(b")")[2].split()[1])


def children():
    """Zombies included."""
    return {pid for pid, parent in _parents() if parent == os.getpid()}


def descendants(root):
    parents, found = dict(_parents()), [root]
    for ancestor in found:
        found += [pid for pid, parent in parents.items() if parent == ancestor]
    return found[1:]


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def threads(pid):
    """Each thread's name, by id."""
    names = {}
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            names[int(task.name)] = (task / "comm").read_text().strip()
    return names


def describe(pid):
    """Its threads, and where in the kernel each sleeps."""
    places = []
    for task, name in threads(pid).items():
        with contextlib.suppress(OSError):
            places.append(f"{name} in {Path(f'/proc/{pid}/task/{task}/wchan').read_text()}")
    return f"pid {pid}: " + ", ".join(places)


def orphans():
    """Reaps children as they end, and returns those that never do."""
    deadline = time.monotonic() + STOP_TIMEOUT_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)
    return sorted(children())
