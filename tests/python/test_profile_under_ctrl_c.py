"""A timed method is native, and Python acts on Ctrl-C as one returns. No batch is lost there."""

import itertools

import numpy as np
import pytest

import forebay as fb
from forebay._tools.profile import hooks


def filled_queue():
    queue = fb.Queue(None, "cpu")
    queue.put_many(np.arange(3))
    return queue


WAYS = {
    "get": lambda: (fb.Queue.get, filled_queue()),
    "get_many": lambda: (fb.Queue.get_many, filled_queue(), 1),
    "batches": lambda: (next, filled_queue().batches(1)),
    "prefetch": lambda: (next, fb.prefetch(map(np.array, range(3)), "cpu")),
}


@pytest.mark.parametrize("way", WAYS)
def test_ctrl_c_as_a_timed_method_returns_loses_no_batch(way, monkeypatch):
    def interrupt(_batch):
        raise KeyboardInterrupt  # which comes again once the timed method has returned

    monkeypatch.setattr(hooks.batches, "look_into", interrupt)
    got = []
    with fb.profile():
        take, *arguments = WAYS[way]()
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                got.extend(itertools.starmap(take, [arguments]))
    assert [batch.item() for batch in got] == [0, 1, 2]
