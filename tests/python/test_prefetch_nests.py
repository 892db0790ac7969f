"""Containers come back as the same types, with their arrays replaced."""

import collections
import dataclasses
import types
from collections.abc import Mapping, MutableMapping

import numpy as np
import pytest
import torch
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput

import forebay as fb
from graphs import Batch, Data, HeteroData

Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    name: str


@dataclasses.dataclass
class Derived:
    x: object
    name: str = dataclasses.field(init=False)

    def __post_init__(self):
        self.name = "n"


class Tagged(dict):
    def __init__(self, tag, **items):
        super().__init__(items)
        self.tag = tag


class Dotted(dict):
    def __init__(self, *items, **named):
        super().__init__(*items, **named)
        self.__dict__ = self


class Looked(dict):
    __getattr__ = dict.__getitem__


class ReadOnly(Mapping):
    def __init__(self, tag, items):
        self.tag, self._inner = tag, {"items": items}

    def __getitem__(self, key):
        return self._inner["items"][key]

    def __iter__(self):
        return iter(self._inner["items"])

    def __len__(self):
        return len(self._inner["items"])


class Wrapper(ReadOnly, MutableMapping):
    def __setitem__(self, key, value):
        self._inner["items"][key] = value

    def __delitem__(self, key):
        del self._inner["items"][key]


class Row(list):
    pass


def as_tensors(batch, **options):
    (result,) = fb.prefetch([batch], "cpu", framework="torch", **options)
    return result


MAPPINGS = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": lambda **items: collections.defaultdict(list, items),
    "UserDict": collections.UserDict,
    "proxy": lambda **items: types.MappingProxyType(items),
    "own constructor": lambda **items: Tagged("t", **items),
    "attributes are items": Dotted,
    "attributes look up items": Looked,
    "read-only": lambda **items: ReadOnly("t", items),
    "wraps a dict": lambda **items: Wrapper("t", items),
}


@pytest.mark.parametrize("make", MAPPINGS.values(), ids=MAPPINGS)
def test_mappings_keep_their_type_and_leave_the_source_alone(make):
    sent = make(x=np.arange(3), name="n", more={"y": np.ones(1)})
    result = as_tensors(sent)
    assert type(result) is type(sent)
    assert list(result) == ["x", "name", "more"]
    assert torch.equal(result["x"], torch.arange(3))
    assert isinstance(result["more"]["y"], torch.Tensor)
    assert result["name"] == "n"
    assert type(sent["x"]) is type(sent["more"]["y"]) is np.ndarray
    if isinstance(sent, Tagged | ReadOnly):
        assert result.tag == "t"
    if isinstance(sent, Dotted | Looked):
        assert result.x is result["x"]


@pytest.mark.parametrize(
    "sent",
    [
        Pair(np.arange(3), "n"),
        Frozen(np.arange(3), "n"),
        Derived(np.arange(3)),
        types.SimpleNamespace(x=np.arange(3), name="n"),
    ],
    ids=lambda sent: type(sent).__name__,
)
def test_records_keep_their_type(sent):
    result = as_tensors(sent)
    assert (type(result), result.name) == (type(sent), "n")
    assert torch.equal(result.x, torch.arange(3))
    assert type(sent.x) is np.ndarray


def test_sequences_keep_their_type():
    largest = torch.arange(6).view(2, 3).max(0)
    sent = (Row([np.ones(1), "a"]), [(np.ones(1),)], torch.Size([2, 3]), largest)
    result = as_tensors(sent)
    assert [type(part) for part in result] == [type(part) for part in sent]
    assert isinstance(result[0][0], torch.Tensor)
    assert type(result[1][0]) is tuple
    assert result[3].values.tolist() == [3, 4, 5]


def test_other_leaves_pass_through_as_they_are():
    others = [None, "text", b"raw", 3, np.float32(2), object(), range(2), Frozen, np.ndarray]
    result = as_tensors([np.ones(1), *others])
    assert all(got is sent for got, sent in zip(result[1:], others, strict=True))


def test_hugging_face_containers_keep_their_class_and_metadata():
    encodings = [object()]
    sent = BatchEncoding({"input_ids": np.ones((1, 4), int)}, encoding=encodings, n_sequences=2)
    result, output = as_tensors([sent, BaseModelOutput(last_hidden_state=np.ones(2))])
    assert (type(result), result.encodings, result.n_sequences) == (BatchEncoding, encodings, 2)
    assert isinstance(result.input_ids, torch.Tensor)
    assert isinstance(sent.input_ids, np.ndarray)
    assert isinstance(output.last_hidden_state, torch.Tensor)
    assert output.last_hidden_state is output["last_hidden_state"]


def test_a_graph_batch_keeps_its_class_and_can_be_split_again():
    graphs = [
        Data(x=torch.rand(n, 2), edge_index=torch.zeros(2, n, dtype=torch.long), name=f"g{n}")
        for n in (2, 3)
    ]
    sent = Batch.from_data_list(graphs)
    result = as_tensors(sent)
    assert (type(result), result.num_graphs, result.name) == (type(sent), 2, ["g2", "g3"])
    assert all(result[key].data_ptr() != sent[key].data_ptr() for key in ("x", "edge_index", "ptr"))
    assert torch.equal(result.to_data_list()[1].x, graphs[1].x)


def test_a_heterogeneous_graph_has_every_array_moved():
    sent = HeteroData()
    sent["paper"].x = np.ones((2, 3))
    sent["paper", "cites", "paper"].edge_index = np.zeros((2, 1), int)
    result = as_tensors(sent, keep_on_host=["paper.x", "paper__cites__paper.edge_index"])
    assert isinstance(result["paper"].x, torch.Tensor)
    assert isinstance(result["cites"].edge_index, torch.Tensor)
    assert isinstance(sent["paper"].x, np.ndarray)


def cyclic():
    batch = {"x": np.ones(1), "parts": []}
    batch["parts"].append(batch)
    return batch


def nested(levels, width=1):
    batch = np.ones(1) if width == 1 else None
    for _ in range(levels):
        batch = [batch] * width
    return batch


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (cyclic, ValueError, "prefetch: the batch is cyclic: a dict"),
        (lambda: nested(5000), ValueError, "nested more than 100 levels"),
        (lambda: nested(20, width=8), ValueError, "over 1,000,000 items"),
        (
            lambda: {"x": np.broadcast_to(np.float32(0), (1 << 21, 1 << 21))},
            MemoryError,
            r'cannot allocate 16\.0 TiB.*smaller batches.*leaf "x", of shape \(2097152, 2097152\)',
        ),
        (lambda: torch.zeros(1).expand(1 << 30, 1 << 30), MemoryError, "larger than any memory"),
    ],
    ids=["cyclic", "deep", "exponential", "too large", "beyond addressing"],
)
@pytest.mark.parametrize("depth", [0, 2])
def test_a_bad_batch_raises_at_its_place_and_the_others_arrive(make, error, message, depth):
    batches = iter(fb.prefetch([np.array(1), make(), np.array(3)], "cpu", depth=depth))
    assert next(batches) == 1
    with pytest.raises(error, match=message):
        next(batches)
    assert list(batches) == [3]


def test_a_nest_at_the_depth_limit_arrives():
    assert repr(as_tensors(nested(100))).count("[") == 101


def test_a_container_that_cannot_be_rebuilt_fails_only_its_batch():
    class Picky(dict):
        def __setitem__(self, key, value):
            if isinstance(value, torch.Tensor):
                raise LookupError("no tensors")
            super().__setitem__(key, value)

    batches = iter(fb.prefetch([Picky(x=np.ones(1)), np.array(2)], "cpu", framework="torch"))
    with pytest.raises(LookupError, match="no tensors"):
        next(batches)
    assert list(batches) == [2]


@pytest.mark.parametrize("path", ["meta", "meta.id", "pair.x", "pair.0", "pair.name", "a.b", "7"])
def test_keep_on_host_accepts_every_path_that_exists(path):
    batch = {"meta": {"id": np.ones(1)}, "pair": Pair(np.ones(1), ""), "a.b": 1, 7: np.ones(1)}
    assert list(as_tensors(batch, keep_on_host=path)) == list(batch)


@pytest.mark.parametrize("path", ["lenghts", "meta.i", "meta.id.0", ""])
def test_a_keep_on_host_path_that_matches_nothing_lists_those_that_would(path):
    batch = {"lengths": np.ones(1), "meta": {"id": np.ones(1)}}
    with pytest.raises(ValueError, match=f'names "{path}".*only "lengths", "meta", "meta.id"'):
        as_tensors(batch, keep_on_host=[path])


def test_a_later_batch_may_lack_a_kept_leaf():
    batches = [{"x": np.ones(1), "extra": np.ones(1)}, {"x": np.ones(1)}]
    assert len(list(fb.prefetch(batches, "cpu", keep_on_host=["extra"]))) == 2
