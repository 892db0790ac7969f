"""Datasets and helpers for the loader's tests. Spawned workers import this, so it has no torch."""

import contextlib
import multiprocessing
import os
import random
import sys
import threading
import time

import numpy as np

import forebay as fb

WIDE = 1 << 16  # int32 elements in a sample whose batch gets a block of its own

WAYS = {
    "process": {"workers": 2},
    "spawn": {"workers": 1, "mode": "spawn"},
    "forkserver": {"workers": 1, "mode": "forkserver"},
    "thread": {"workers": 2, "mode": "thread"},
    "inline": {"workers": 0},
    "process, depth 0": {"workers": 2, "depth": 0},
    "thread, depth 0": {"workers": 2, "mode": "thread", "depth": 0},
}
MAIN_WAYS = ["process", "thread", "inline"]


def load(dataset, batch_size, way="process", **options):
    return fb.Loader(dataset, batch_size, **{"device": "cpu", **WAYS[way], **options})


def listed(batches):
    return [batch.tolist() for batch in batches]


def flat(batches):
    return [item for batch in batches for item in batch.tolist()]


class Made:
    """Sample i is `make(i)`."""

    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def wide(index):
    return np.full(WIDE, index, np.int32)


def record(index):
    return {"image": wide(index), "label": index, "name": f"n{index}"}


def is_wide(batch, indices):
    return np.array_equal(batch, np.repeat(np.array(indices)[:, None], WIDE, 1))


def fails_at_three(index):
    if index == 3:
        raise FileNotFoundError(2, "No such file", "three.jpg")
    return index


def augmented(index):
    torch = sys.modules.get("torch")
    return np.array([index, random.random(), np.random.random(), torch.rand(()) if torch else 0])


def sleep_for_the_first(samples):
    time.sleep(samples[0])
    return wide(0)


def where(_index):
    return os.getpid(), threading.get_ident()


class Epochal(Made):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class Counted(Made):
    """Counts how often each sample has been asked for, in whichever forked process."""

    def __init__(self, length, make=int):
        super().__init__(length, make)
        self._asked = multiprocessing.RawArray("q", length)

    def __getitem__(self, index):
        self._asked[index] += 1
        return self.make(index)

    @property
    def asked(self):
        return sum(self._asked)


class Gated(Counted):
    """One sample waits until the gate is opened."""

    def __init__(self, length, at):
        super().__init__(length)
        self._at, self._open = at, multiprocessing.RawValue("b")

    def open(self):
        self._open.value = 1

    def is_stuck(self):
        return self._asked[self._at] > 0

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        while index == self._at and not self._open.value:
            time.sleep(0.005)
        return sample


class Opaque:
    """No container that Forebay knows."""

    def __init__(self, held):
        self.held = held


class WillNotUnpickle(Made):
    def __setstate__(self, state):
        raise LookupError("the index is gone")


def is_running(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(") ")[2][0] != "Z"
    return False


def worker_pids():
    children = multiprocessing.active_children()
    return {child.pid for child in children if child.name.startswith("forebay-worker")}


def loader_threads():
    return {thread for thread in threading.enumerate() if thread.name == "forebay-loader"}


def copied_bytes(pipeline):
    owner = pipeline._state if isinstance(pipeline, fb.Loader) else pipeline._passes
    return owner.context.counters.copied_bytes()


PRELUDE = f"""
        import sys; sys.path.insert(0, {os.path.dirname(__file__)!r})
        import gc, os, signal, threading, time, numpy as np, forebay as fb
        from loading import *
"""
