"""Runs queue calls on other threads, and reads their results wherever they are."""

import threading
import time
from concurrent.futures import Future

import numpy as np
import torch

from support import eventually


def on_host(array):
    return array.cpu().numpy() if isinstance(array, torch.Tensor) else np.asarray(array)


def values(array):
    return on_host(array).tolist()


def start(call, *args, **options):
    future = Future()

    def run():
        try:
            future.set_result(call(*args, **options))
        except BaseException as error:
            future.set_exception(error)

    future.thread = threading.Thread(target=run, daemon=True)
    future.thread.start()
    return future


def blocked(call, *args, **options):
    """Starts a call, and returns once it has taken its place in line and sleeps there."""
    queue = call.__self__
    side = "consumer_wait_s" if call.__name__.startswith("get") else "producer_wait_s"

    def waiters():
        # Each waiter adds a second a second. Bracketing the readings gives a sure lower bound.
        start_time, before = time.monotonic(), queue.stats()[side]
        time.sleep(0.01)
        after, end_time = queue.stats()[side], time.monotonic()
        return (after - before) / (end_time - start_time)

    already = round(max(waiters() for _ in range(3)))
    future = start(call, *args, **options)
    eventually(lambda: future.done() or waiters() > already + 0.5)
    assert not future.done()
    return future
