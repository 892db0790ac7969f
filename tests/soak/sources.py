"""Scenarios for `prefetch`, `FeatureTable` and `readback`."""

import sys
from collections import deque

import data
import numpy as np
from rounds import LOST, Leave

import forebay as fb

DEPTHS = [0, 1, 2, 5, "auto"]


class Batches:
    """An iterator that Ctrl-C does not finish, as it would a generator."""

    def __init__(self, make, parts):
        self._make, self._parts, self._next = make, parts, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self._next == len(self._parts):
            raise StopIteration
        batch = self._make(self._parts[self._next])
        self._next += 1
        return batch


def drain(this, pipeline, expected):
    batches = this.call(iter, pipeline)
    for batch in expected:
        this.check(this.take(next, batches), batch)
    assert this.call(next, batches, None) is None, "a batch too many"


def prefetch(this, borrow=False):
    rows, size = data.draw(this.rng, ragged=this.rng.random() < 0.3)
    parts = data.cut(range(len(rows)), size)
    buffer = np.empty((size, rows.width), np.uint8)
    pins = borrow and this.stage.on_gpu and this.choose(pins=[False, True])["pins"]

    def make(indices):
        batch = rows.batch(indices)
        if pins:
            batch["x"] = this.stage.torch.from_numpy(batch["x"]).pin_memory()
        elif not borrow:  # so the source may refill its buffer
            view = buffer[: len(indices), : batch["x"].shape[1]]
            view[:] = batch["x"]
            batch["x"] = view
        return batch

    options = this.place() | this.choose(depth=DEPTHS, keep_on_host=[(), (), ["index"], ["x"]])
    pipeline = fb.prefetch(lambda: Batches(make, parts), borrow=borrow, **options)
    with this.owning(pipeline):
        for _ in range(2):
            drain(this, pipeline, map(rows.batch, parts))


def leaving(this):
    """Prefetchers take turns at one iterator. Each is left early, and the next must go on."""
    rows, size = data.draw(this.rng)
    parts = deque(data.cut(range(len(rows)), size))
    source, place = Batches(rows.batch, list(parts)), this.place()
    while parts:
        pipeline = fb.prefetch(source, **place, **this.choose(depth=DEPTHS))
        with this.owning(pipeline):
            batches = this.call(iter, pipeline)
            for _ in range(min(len(parts), this.rng.randint(0, 6))):
                this.check(this.take(next, batches), rows.batch(parts.popleft()))
            if not parts:
                assert this.call(next, batches, None) is None, "a batch too many"
        if this.is_being_closed:  # which drops what was read ahead, if it wakes the consumer
            raise Leave
        del pipeline, batches


def make_table(this, rows, place):
    source = rows.whole()["x"]
    options = this.choose(method=["auto", "staged", "direct"], device_cache=[0, source.nbytes // 3])
    if this.choose(in_file=[False, False, True])["in_file"]:
        source = save(this, source)
    return fb.FeatureTable(source, **place, **(options if this.stage.torch else {}))


def save(this, array):
    path = this.stage.folder / "rows.npy"
    path.unlink(missing_ok=True)  # the last round's may still be open
    np.save(path, array)
    return fb.open_npy(path, **this.choose(page_cache=[True, False]))


def table(this):
    rows, size = data.draw(this.rng)
    place = this.place()
    with this.owning(make_table(this, rows, place)) as features:
        for _ in range(25):
            given = ids = np.array(this.rng.choices(range(len(rows)), k=this.rng.randint(1, size)))
            if this.stage.on_gpu and this.rng.random() < 0.3:
                given = this.stage.torch.from_numpy(ids).to(place["device"])
            if (x := this.take(features.__getitem__, given)) is not LOST:
                this.check({"x": x}, {"x": rows.batch(ids)["x"]})


def readback(this):
    try:
        _read_back(this)
    finally:
        if not this.is_exiting:
            fb.flush()  # or a failed GPU's errors would come at the exit


def _read_back(this):
    rows, size = data.draw(this.rng)
    place, behind = this.place(), this.rng.choice([0, 1, 8])
    pending, asked, called = deque(), [], []
    for number, indices in enumerate(data.cut(range(len(rows)), size)):
        tree = {key: _put(array, **place) for key, array in rows.batch(indices).items()}
        future = this.take(fb.readback, tree)
        for array in tree.values():
            _overwrite(this, array)
        if future is not LOST:
            future.then(lambda _value, number: called.append(number), number)
            asked.append(number)
            pending.append((future, indices))
        while len(pending) > behind:
            future, indices = pending.popleft()
            this.check(this.call(future.result), rows.batch(indices))
    this.call(fb.flush)
    assert called == asked, f"callbacks ran as {called}"
    for future, indices in pending:
        this.check(future.result(0), rows.batch(indices))


def _put(array, framework, device):
    library = sys.modules[framework]
    if framework == "torch":
        return library.from_numpy(array).to(device)
    if framework == "numpy":
        return array
    # Not jnp.array or tf.Variable, which cache something for each shape and so seem to leak.
    return library.device_put(array) if framework == "jax" else library.constant(array)


def _overwrite(this, array):
    if getattr(array, "is_cuda", False):
        stream = this.stage.torch.cuda.current_stream(array.device).cuda_stream
        this.stage.standin.fill(stream, array.data_ptr(), array.nbytes, 0)
    elif this.stage.torch:
        array[...] = 0
    elif hasattr(array, "delete"):
        array.delete()
