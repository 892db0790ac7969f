"""Every pipeline reports to a profile, and describes itself."""

import itertools
import random
import time

import numpy as np
import pytest
import torch

import forebay as fb
import forebay.torch
from forebay._pipeline.iterator import BatchIterator
from forebay._tools.profile.command import _ScriptProfile

ROWS = list(np.zeros((4, 2)))


def from_a_queue():
    queue = fb.Queue(4, "cpu")
    queue.put_many(np.array(ROWS))
    queue.close()
    yield queue.get()
    yield queue.get_many(1)
    yield from queue.batches(1)


PIPELINES = {
    "prefetch(list)": lambda: fb.prefetch(ROWS, "cpu"),
    "Loader(list, 4 samples, 0 workers)": lambda: fb.Loader(ROWS, 1, workers=0, device="cpu"),
    "Loader(list, 4 samples, 1 worker)": lambda: fb.Loader(
        ROWS, 1, workers=1, mode="thread", device="cpu"
    ),
    "forebay.torch.DataLoader(list, 4 samples, 0 workers)": lambda: forebay.torch.DataLoader(ROWS),
    "DataLoader(list, 4 samples, 0 workers)": lambda: torch.utils.data.DataLoader(ROWS),
    "Queue(cpu)": from_a_queue,
    "watch(list)": lambda: fb.watch(ROWS),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_describes_itself_whenever_the_profile_starts(name):
    with _ScriptProfile() as whole:
        list(itertools.chain(PIPELINES[name]()))
    batches = iter(PIPELINES[name]())
    with _ScriptProfile() as midway:
        list(itertools.chain(batches))
    for profile in whole, midway:
        assert profile.report().steps == 3
        assert name in str(profile.report())


def test_a_profile_replaces_no_method_of_ours():
    ours = [fb.Queue, fb.Loader, fb.Prefetcher, forebay.torch.DataLoader, BatchIterator]
    before = [dict(vars(kind)) for kind in ours]
    with _ScriptProfile():
        assert [dict(vars(kind)) for kind in ours] == before


def test_a_source_that_shares_a_generator_with_the_loop_is_not_blamed_on_the_gil():
    def source():
        for _ in range(12):
            time.sleep(0.005)
            yield np.array(random.random())

    with fb.profile() as profile:
        for _ in fb.prefetch(source(), "cpu"):
            random.random()
    assert profile.report().causes == ("on_demand",)
    assert "a generator of its own" in " ".join(str(profile.report()).split())
