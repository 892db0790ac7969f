"""The profiler finds methods by name, and passes over those that it cannot find or describe."""

import numpy as np
import torch

import forebay as fb
import forebay.torch
from forebay._tools.profile import sites
from forebay._tools.profile.profiling import Profile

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


def test_every_method_that_is_named_is_timed(monkeypatch):
    unseen = {site[:3] for site in (*sites.OWN, *sites.STOCK)}

    def observed(site):
        def key(*arguments):
            found = site.key(*arguments)
            if found is not None and site.describe(*arguments).name in PIPELINES:
                unseen.discard(site[:3])
            return found

        return site._replace(key=key)

    monkeypatch.setattr(Profile, "_sites", [list(map(observed, [*sites.OWN, *sites.STOCK]))])
    for name, make in PIPELINES.items():
        with fb.profile() as profile:
            for _ in make():
                pass
        assert profile.report().steps == 3, name
        assert name in str(profile.report())
    assert unseen == set()
