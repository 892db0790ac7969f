"""A Ctrl-C while worker processes are being started or dismissed leaves nothing behind."""

import gc
import multiprocessing.resource_tracker
import os
import signal
import socket
import threading
from pathlib import Path

import pytest

import forebay as fb
from forebay._pipeline.workers import child
from forebay._pipeline.workers.processes import WorkerProcesses
from support import eventually


def held():
    gc.collect()
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    links = (os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
    return {*children, *(link for link in links if ":[" in link or "forebay-job" in link)}


@pytest.mark.parametrize(
    ("mode", "owner", "name"),
    [
        ("process", os, "fork"),
        ("process", socket.socket, "detach"),
        ("process", threading, "Thread"),
        ("process", WorkerProcesses, "__init__"),
        ("spawn", child, "_anonymous_file"),
    ],
)
def test_ctrl_c_leaves_no_worker_and_no_descriptor(mode, owner, name, monkeypatch):
    original, pid = getattr(owner, name), os.getpid()

    def then_ctrl_c(*arguments, **options):
        monkeypatch.undo()
        result = original(*arguments, **options)
        if os.getpid() == pid:  # as Python does once any thread has had the signal
            signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
        return result

    multiprocessing.resource_tracker.ensure_running()
    before = held()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(owner, name, then_ctrl_c)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(fb.Loader(range(2), 1, workers=1, mode=mode, persistent=False, device="cpu"))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    eventually(lambda: held() <= before)
