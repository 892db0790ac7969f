"""Scenarios for `Queue`."""

import contextlib
import functools
import random
import threading

import data
import numpy as np
from rounds import LOST

import forebay as fb


class Abandon(Exception):  # noqa: N818
    """Leaves a reservation unfilled."""


def _produce(this, queue, rows, indices, rng):
    """Stores them in order, by every means, with timeouts and abandoned reservations."""
    while indices:
        way = rng.choice(["put", "put_many", "reserve", "abandon"])
        count = 1 if way == "put" else min(rng.randint(1, 20), len(indices))
        timeout = rng.choice([None, None, 0.001])
        try:
            if way == "put":
                queue.put(rows[indices[0]], timeout)
            elif way == "put_many":
                queue.put_many(rows.batch(indices[:count]), timeout)
            else:
                with queue.reserve(count, timeout) as room:
                    for key, array in rows.batch(indices[:count]).items():
                        room[key][:] = array if way == "reserve" else 0
                    if way == "abandon":
                        raise Abandon
        except (Abandon, TimeoutError, MemoryError) as error:
            if isinstance(error, MemoryError) and not this.denies_memory:
                raise
            count = getattr(error, "stored", 0)
        except RuntimeError as error:
            if isinstance(error, fb.Closed) or this.is_due(error):
                return
            raise
        indices = indices[count:]


def from_threads(this, resident=False):
    rows, size = data.draw(this.rng)
    options = this.place() | this.choose(batch_size=[size, size, None])
    capacity = this.rng.choice([1, size, 3 * size + 1, None])
    queue = fb.Queue(
        capacity, example=rows[0], resident=resident, keep_on_host=["index"], **options
    )
    count = this.rng.randint(1, 3)
    due = list(range(count))  # each producer's next index
    producers = [
        threading.Thread(
            target=_produce,
            args=(this, queue, rows, range(first, len(rows), count), random.Random(first + size)),
            daemon=True,
        )
        for first in due
    ]
    with contextlib.ExitStack() as stack:
        for producer in producers:
            producer.start()
        stack.callback(_dismiss, this, queue, producers)
        stack.enter_context(this.owning(queue, functools.partial(queue.close, cancel=True)))
        left = len(rows)
        while left:
            asked = min(left, this.dice.choice([size, size, this.dice.randint(1, 2 * size)]))
            least = this.dice.choice([asked, asked, 1])
            timeout = this.dice.choice([None, None, 0.0005])
            get = functools.partial(queue.get_many, asked, timeout, at_least=least)
            try:
                batch = this.take(get)
            except TimeoutError:
                continue
            if batch is LOST:  # which for a queue takes nothing
                continue
            parts = batch if this.splits else [batch]
            indices = np.concatenate([np.asarray(part["index"]) for part in parts])
            assert least <= len(indices) <= asked
            for index in indices.tolist():
                assert index == due[index % count], f"sample {index} came when {due} were due"
                due[index % count] += count
            this.check(batch, rows.batch(indices))
            left -= len(indices)
        assert len(queue) == 0, "samples too many"


def _dismiss(this, queue, producers):
    if not this.is_exiting:
        queue.close(cancel=True)
        for producer in producers:
            producer.join()


def from_the_loop(this):
    """One thread puts and gets, so Ctrl-C reaches puts too, and the queue can be dropped."""
    rows, size = data.draw(this.rng)
    options = this.place() | this.choose(batch_size=[size, None], resident=[False, True])
    stored = taken = 0
    with this.owning(fb.Queue(None, example=rows[0], **options)) as queue:
        while taken < len(rows):
            batch = rows.batch(range(stored, min(len(rows), stored + 2 * size)))
            try:
                whole = this.attempt(queue.put_many, batch)
                stored += len(batch["x"]) if whole else this.stage.interrupter.stored
            except MemoryError as error:
                assert this.denies_memory
                stored += error.stored
            assert len(queue) == stored - taken, f"{len(queue)} samples, not {stored - taken}"
            if stored == taken:
                continue
            count = min(this.dice.choice([0, size, size, size + 1]), stored - taken)
            batch = this.take(queue.get_many, count) if count else this.take(queue.get)
            if batch is not LOST:
                one = {key: np.asarray(value) for key, value in rows[taken].items()}
                this.check(batch, rows.batch(range(taken, taken + count)) if count else one)
                taken += count or 1
