"""A Ctrl-C in iter(), just after a loader's threads have started, leaves none of them running."""

import signal
import threading

import pytest

import forebay as fb
from forebay._pipeline.threads import ThreadFeed
from forebay.torch import DataLoader
from support import eventually

LOADERS = {
    "Loader": lambda: fb.Loader(range(4), 2, mode="thread", workers=2, device="cpu"),
    "drop-in": lambda: fb.prefetch(DataLoader(range(4), 2), "cpu"),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_ctrl_c_in_iter_leaves_no_thread(kind, monkeypatch):
    start, before, started = ThreadFeed.__init__, set(threading.enumerate()), set()

    def then_ctrl_c(*arguments):
        monkeypatch.undo()
        start(*arguments)
        started.update(set(threading.enumerate()) - before)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ThreadFeed, "__init__", then_ctrl_c)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with LOADERS[kind]() as loader:
            with pytest.raises(KeyboardInterrupt):
                iter(loader)
            assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    finally:
        signal.signal(signal.SIGINT, previous)
    assert started
    eventually(lambda: not any(thread.is_alive() for thread in started))
