"""Batch classes with `to()` or `cuda()`, and TensorDicts, arrive on the GPU."""

import numpy as np
import pytest
import torch
from steps import noise, saw, step
from tensordict import NonTensorStack, TensorDict, lazy_stack

import forebay as fb
import forebay.torch
import standin
from loading import Made, load

ROWS = noise(0, (4, 200_000))


class InPlace:
    def __init__(self, x):
        self.x, self.lengths, self.moves = x, torch.arange(2), []

    def to(self, device, non_blocking=False):
        self.x = self.x.to(device, non_blocking=non_blocking)
        self.moves.append(device)


class Copying:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x

    def to(self, *args, **kwargs):
        return Copying(self.x.to(*args, **kwargs))


class OnlyCuda:
    def __init__(self, x):
        self.x = x

    def cuda(self):
        self.x = self.x.cuda()
        return self


class OfNumpy:
    def __init__(self, x):
        self.x = x.numpy()

    def to(self, device):
        self.x = torch.from_numpy(self.x).to(device)
        return self


class Quantity:
    units = "m"

    def __init__(self, x):
        self.x = x

    def to(self, other):
        raise AssertionError("a device is no unit")


def queued(make, count, device, **options):
    queue = fb.Queue(None, device, **options)
    for index in range(count):
        queue.put(make(index))
    return [queue.get() for _ in range(count)]


def loader(way):
    return lambda make, count, device, **options: load(
        Made(count), 1, way, workers=1, collate=lambda s: make(s[0]), device=device, **options
    )


def drop_in(workers):
    return lambda make, count, device, **options: forebay.torch.DataLoader(
        range(count), collate_fn=lambda s: make(s[0]), num_workers=workers, device=device, **options
    )


WAYS = {
    "prefetch": lambda make, count, device, **options: fb.prefetch(
        map(make, range(count)), device, **options
    ),
    "queue": queued,
    "threads": loader("thread"),
    "processes": loader("process"),
    "drop-in": drop_in(0),
    "drop-in's workers": drop_in(1),
}
ways = pytest.mark.parametrize("way", WAYS)


@ways
def test_batch_classes_are_moved_by_their_own_methods_from_a_refilled_buffer(way):
    buffer = torch.empty(ROWS.shape[1], dtype=torch.uint8)

    def make(index):
        buffer.numpy()[:] = ROWS[index]
        return tuple(kind(buffer) for kind in (InPlace, Copying, OnlyCuda, OfNumpy))

    standin.schedule_late()
    with torch.cuda.stream(torch.cuda.Stream()):
        batches = list(WAYS[way](make, len(ROWS), "cuda"))
        tickets = [[step(each.x) for each in batch] for batch in batches]
    assert all(saw(ticket, row) for own, row in zip(tickets, ROWS, strict=True) for ticket in own)
    assert all(each.x.is_cuda for batch in batches for each in batch)
    assert batches[0][0].lengths.is_cpu
    assert batches[0][0].moves == [torch.device("cuda", 0)]


@ways
def test_models_quantities_and_kept_leaves_are_not_moved(way):
    def make(_):
        x = torch.ones(2)
        return {"model": torch.nn.Linear(1, 1), "metres": Quantity(x), "kept": InPlace(x), "x": x}

    (batch,) = WAYS[way](make, 1, "cuda", keep_on_host=["kept"])
    assert batch["x"].is_cuda
    assert all(each.is_cpu for each in (batch["model"].weight, batch["metres"].x, batch["kept"].x))


def test_the_sources_own_object_stays_on_the_host_even_if_borrowed():
    own = InPlace(torch.ones(2))
    (batch,) = fb.prefetch([own], "cuda", borrow=True)
    assert (batch.x.is_cuda, own.x.is_cpu, own.moves) == (True, True, [])


def test_a_method_that_raises_fails_only_its_batch():
    batches = fb.prefetch([InPlace(None), InPlace(torch.ones(1))], "cuda")
    with pytest.raises(AttributeError, match="'to'"):
        next(batches)
    assert next(batches).x.is_cuda


@pytest.mark.gpus(2)
@pytest.mark.parametrize("way", ["prefetch", "queue", "processes"])
def test_a_batch_class_is_not_split(way):
    with pytest.raises(TypeError, match="cannot be split among devices"):
        list(WAYS[way](lambda _: InPlace(torch.ones(2)), 1, ["cuda:0", "cuda:1"]))


def table(_=0):
    x = torch.from_numpy(ROWS)
    entries = {"x": x, "inner": {"y": torch.arange(4)}, "id": NonTensorStack(*"abcd")}
    return TensorDict(entries, [4], device="cpu").lock_()


@ways
def test_a_tensordict_says_where_its_entries_are(way):
    standin.schedule_late()
    (batch,) = WAYS[way](table, 1, "cuda")
    assert batch.device == batch["inner"].device == batch["x"].device == torch.device("cuda", 0)
    assert (batch.batch_size, batch.is_locked, batch["id"]) == ((4,), True, list("abcd"))
    assert saw(step(batch["x"]), ROWS)

    (batch,) = WAYS[way](table, 1, "cuda", keep_on_host=["inner.y"])
    assert (batch.device, batch["x"].is_cuda, batch["inner", "y"].is_cpu) == (None, True, True)


@pytest.mark.parametrize("way", ["prefetch", "processes"])
def test_a_lazy_stack_is_moved_and_kept_by_key(way):
    def make(_):
        return lazy_stack([TensorDict({"x": torch.ones(n), "n": torch.tensor(n)}) for n in (1, 2)])

    (batch,) = WAYS[way](make, 1, "cuda", keep_on_host=["n"])
    assert [(each["x"].is_cuda, each["n"].is_cpu) for each in batch] == [(True, True)] * 2


@pytest.mark.gpus(2)
@pytest.mark.parametrize("way", ["prefetch", "queue", "processes"])
def test_a_tensordict_is_split_among_gpus(way):
    both = ["cuda:0", "cuda:1"]
    if way == "queue":
        queue = fb.Queue(4, both, batch_size=4)
        queue.put_many(table())
        parts = queue.get_many(4)
    else:
        (parts,) = WAYS[way](table, 1, both)
    for index, (part, rows) in enumerate(zip(parts, np.split(ROWS, 2), strict=True)):
        assert (part.batch_size, part.device) == ((2,), torch.device("cuda", index))
        assert part["id"] == list("abcd"[2 * index :][:2])
        assert saw(step(part["x"]), rows)
