"""TensorDicts, and other mappings that do not iterate over their keys, arrive as what they are."""

from collections.abc import Mapping

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, lazy_stack, tensorclass

import forebay as fb
import forebay.torch
from loading import MAIN_WAYS, Made, load


@tensorclass
class Step:
    x: torch.Tensor
    name: str
    absent: torch.Tensor = None


@tensorclass
class Scaled:
    x: torch.Tensor

    def __post_init__(self):
        self.x = self.x * 2


def rows():
    entries = {
        "x": torch.arange(10.0).view(5, 2),
        "inner": TensorDict({"y": torch.arange(15).view(5, 3)}, [5, 3]),
        "empty": {},
        "task": "walk",
        "id": NonTensorStack(*"abcde"),
    }
    return TensorDict(entries, [5], device="cpu", names=["row"])


def ragged():
    return lazy_stack([TensorDict({"x": torch.ones(n)}) for n in (1, 2)])


KINDS = {
    "plain": rows,
    "locked": lambda: rows().lock_(),
    "no batch axes": lambda: TensorDict({"x": torch.ones(2), "y": torch.ones(3)}),
    "lazy": ragged,
    "nested lazy": lambda: TensorDict({"in": ragged()}, [2]),
    "tensorclass": lambda: Step(torch.zeros(5), "a", batch_size=[5]),
    "post-initialised": lambda: Scaled(torch.ones(5), batch_size=[5]),
    "in a dict": lambda: {"rows": rows()},
}


def outline(value):
    """All that there is to know of it, in a form that compares."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: outline(each) for key, each in value.items()}
    if getattr(value, "_is_non_tensor", False):
        return value.tolist()
    if isinstance(value, LazyStackedTensorDict):
        return value.stack_dim, list(map(outline, value.tensordicts))
    facts = type(value), value.batch_size, value.device, value.is_locked
    return facts, outline(dict(value.items()))


def drop_in(make, workers):
    return forebay.torch.DataLoader(
        [0], collate_fn=lambda _: make(), num_workers=workers, device="cpu"
    )


WAYS = {
    "prefetch": lambda make: fb.prefetch([make()], "cpu"),
    "loader": lambda make: load(Made(1), 1, workers=1, collate=lambda _: make()),
    "drop-in": lambda make: drop_in(make, 0),
    "drop-in's worker": lambda make: drop_in(make, 1),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_batch_arrives_as_it_was(way):
    (batch,) = WAYS[way](lambda: {name: make() for name, make in KINDS.items()})
    assert outline(batch) == {name: outline(make()) for name, make in KINDS.items()}
    assert (batch["plain"].names, batch["tensorclass"].absent) == (["row"], None)


def test_a_refilled_tensordict_is_copied():
    def source(reused=TensorDict({"x": torch.zeros(2), "name": ""}, [2])):  # noqa: B008
        for number in range(3):
            yield reused.update_({"x": torch.full((2,), number), "name": str(number)})

    batches = list(fb.prefetch(source(), "cpu"))
    assert [(b["x"][0], b["name"]) for b in batches] == [(0, "0"), (1, "1"), (2, "2")]


def test_for_numpy_it_is_a_dict():
    (batch,) = fb.prefetch([rows()], "cpu", framework="numpy")
    assert isinstance(batch, dict)
    assert type(batch["inner"]["y"]) is np.ndarray


@pytest.mark.parametrize("way", MAIN_WAYS)
@pytest.mark.parametrize("kind", ["plain", "tensorclass"])
def test_samples_are_stacked_as_torch_stacks_them(way, kind):
    dataset = KINDS[kind]()
    batches = list(load(dataset, 3, way))
    expected = [torch.stack([dataset[i] for i in part]) for part in ([0, 1, 2], [3, 4])]
    assert list(map(outline, batches)) == list(map(outline, expected))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", [{}, {"device": "cpu"}])
def test_the_drop_in_collates_them_as_torch_does(workers, device):
    samples = list(rows())
    ours = forebay.torch.DataLoader(samples, 3, num_workers=workers, **device)
    assert list(map(outline, ours)) == list(map(outline, torch.utils.data.DataLoader(samples, 3)))


def test_samples_that_differ_are_refused_with_the_remedy():
    with pytest.raises(RuntimeError, match="lazy_stack"):
        list(load(ragged().tensordicts, 2, "inline"))
    (batch,) = load(ragged().tensordicts, 2, "inline", collate=lazy_stack)
    assert outline(batch) == outline(ragged())


@pytest.mark.parametrize("kind", ["plain", "tensorclass"])
@pytest.mark.parametrize("first", ["put", "put_many"])
def test_a_queue_gives_them_the_batch_size_of_each_get(kind, first):
    queue, whole = fb.Queue(9, "cpu"), KINDS[kind]()
    queue.put(whole[0]) if first == "put" else queue.put_many(whole[:1])
    queue.put_many(whole[1:4])
    queue.put(whole[4])
    assert outline(queue.get()) == outline(whole[0])
    assert outline(queue.get_many(4)) == outline(whole[1:])


@pytest.mark.parametrize("kind", ["plain", "locked", "tensorclass"])
@pytest.mark.parametrize("way", ["prefetch", "process"])
def test_each_device_gets_its_rows(kind, way):
    make, both = KINDS[kind], ["cpu", "cpu"]
    if way == "prefetch":
        (parts,) = fb.prefetch([make()], both)
    else:
        (parts,) = load(Made(1), 1, workers=1, collate=lambda _: make(), device=both)
    expected = [make()[:3], make()[3:]]
    expected = [each.lock_() if kind == "locked" else each for each in expected]
    assert list(map(outline, parts)) == list(map(outline, expected))


def test_a_lazy_stack_is_neither_split_nor_queued():
    with pytest.raises(TypeError, match="contiguous"):
        next(fb.prefetch([ragged()], ["cpu", "cpu"]))
    with pytest.raises(TypeError, match="contiguous"):
        fb.Queue(4, "cpu").put_many(ragged())


class Columns(Mapping):
    """Iterates over its rows, and counts them."""

    def __init__(self, columns):
        self.columns = dict(columns)

    def keys(self):
        return self.columns.keys()

    def __getitem__(self, name):
        return self.columns[name]

    def __iter__(self):
        return zip(*self.columns.values(), strict=True)

    def __len__(self):
        return len(self.columns["x"])


def test_other_mappings_go_by_their_keys():
    samples = [Columns({"x": np.full(3, number)}) for number in range(2)]
    queue = fb.Queue(2, "cpu")
    for sample in fb.prefetch(samples, "cpu"):
        queue.put(sample)
    for batch in (queue.get_many(2), *load(samples, 2, "inline")):
        assert (type(batch), batch["x"].tolist()) == (Columns, [[0] * 3, [1] * 3])
