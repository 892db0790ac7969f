"""What a queue accepts, what it refuses, and what comes back."""

import collections
import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch
from calls import on_host, values

import forebay as fb
from support import BIG

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Record:
    x: object
    tags: object


def sample(**changes):
    return {"image": np.zeros((3, 4), np.float32), "meta": (1, "a"), **changes}


def batch(**changes):
    return {"image": np.zeros((2, 3, 4), np.float32), "meta": ([1, 2], ["a", "b"]), **changes}


@pytest.mark.parametrize(
    ("call", "given", "message"),
    [
        (
            "put",
            sample(image=np.zeros((4, 3), np.float32)),
            r'"image" has shape \(4, 3\).*\(3, 4\)',
        ),
        ("put", sample(image=np.zeros((3, 4))), r'"image" is a ndarray of float64.*float32'),
        ("put", sample(image=np.zeros((3, 4), np.int32)), '"image" is a ndarray of int32'),
        ("put", sample(image=np.ma.zeros((3, 4), np.float32)), '"image" is a MaskedArray'),
        ("put", sample(image=None), '"image" is None, which does not fit'),
        ("put", sample(meta=(1, "a", 2)), '"meta" is a tuple of 3 items.*have 2 items'),
        ("put", sample(meta=(1.5, "a")), r'"meta\.0" is 1\.5, which does not fit.*int64'),
        ("put", sample(extra=1), r"keys \['image', 'meta', 'extra'\].*\['image', 'meta'\]"),
        ("put", {"image": 1}, r"the sample is a dict with the keys \['image'\]"),
        ("put", np.zeros(2), "the sample is a ndarray"),
        ("put", batch(meta=(1, "a")), r'"image" has shape \(2, 3, 4\).*\(3, 4\)'),
        ("put_many", batch(image=np.zeros((3, 4), np.float32)), r"\(3, 4\).*along a first axis"),
        ("put_many", batch(meta=([1], ["a", "b"])), r'"meta\.0" has shape \(1,\).*\(2, 3, 4\)'),
        ("put_many", batch(meta=([1, 2], ["a"])), r'"meta\.1" has shape \(1,\).*\(2, 3, 4\)'),
        ("put_many", batch(meta=([1, 2], "ab")), r'"meta\.1" is a str. Give a list'),
    ],
)
def test_a_wrong_sample_is_refused_by_leaf_and_nothing_is_stored(new_queue, call, given, message):
    queue = new_queue(9, example=sample())
    with pytest.raises(ValueError, match=rf"^Queue\.{call}: .*{message}.*Nothing was stored"):
        getattr(queue, call)(given)
    assert len(queue) == 0
    queue.put_many(batch())
    assert queue.get_many(2)["meta"][1] == ["a", "b"]


@pytest.mark.parametrize(
    "wrong",
    [(np.ones(3), 1), (np.ones(2, np.float32), 1), (np.ones(2), 2**63), (np.ones(2),), None],
    ids=repr,
)
def test_plain_samples_are_checked_as_closely(new_queue, wrong):
    queue = new_queue(9, example=(np.ones(2), 1))
    with pytest.raises(ValueError, match="Nothing was stored"):
        queue.put(wrong)
    assert len(queue) == 0


def test_a_refused_first_batch_fixes_nothing(new_queue):
    queue = new_queue(9)
    for wrong in ((np.ones(2), np.ones(3)), (np.ones(2), 1), (np.ones(2), ["a"]), ()):
        with pytest.raises(ValueError, match=r"Queue\.put_many"):
            queue.put_many(wrong)
    queue.put({"other": 1})
    assert values(queue.get()["other"]) == 1


@pytest.mark.parametrize(
    ("dtype", "fits", "does_not"),
    [
        (np.uint8, [0, 255, 2.0, True, np.int64(7)], [256, -1, 0.5, float("nan"), "1"]),
        (np.int32, [-(2**31), np.int32(5)], [2**31, 1j]),
        (np.int64, [2**63 - 1], [2**63, 2**70, 1e30]),
        (np.uint64, [2**63], [-1]),
        (
            np.float32,
            [0.1, 3, -float("inf"), np.float32(2), np.float64(0.1)],
            [1e39, 2**24 + 1, 1j],
        ),
        (np.float64, [0.1, 2**53], [2**53 + 1]),
        (np.float16, [0.1], [1e5]),
        (np.complex64, [1j, 2, 0.5], [1e39j]),
        (np.bool_, [True, 0, 1, np.True_], [2, 0.5]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_numbers_are_accepted_when_they_keep_their_meaning(new_queue, dtype, fits, does_not):
    queue = new_queue(99, example=dtype(0))
    for value in does_not:
        for put, given in ((queue.put, value), (queue.put_many, [value])):
            with pytest.raises(TypeError, match="does not fit"):
                put(given)
    for value in fits:
        queue.put(value)
        queue.put_many([value])
    result = on_host(queue.get_many(len(queue)))
    assert result.dtype == dtype
    assert result.tolist() == [dtype(value).item() for value in fits for _ in "12"]


def test_numbers_and_their_lists_become_arrays_and_other_objects_lists(new_queue):
    queue, token = new_queue(9), object()
    for i in range(2):
        queue.put((i, i / 2, i > 0, [[i, 1]], "s", None, token, ["t"] * i, np.array(["u"])))
    *arrays, text, nothing, tokens, tags, strings = queue.get_many(2)
    assert [on_host(array).dtype.name for array in arrays] == ["int64", "float64", "bool", "int64"]
    assert values(arrays[3]) == [[[0, 1]], [[1, 1]]]
    assert (text, nothing, tokens, tags) == (["s"] * 2, [None] * 2, [token] * 2, [[], ["t"]])
    assert [array.tolist() for array in strings] == [["u"]] * 2


def test_containers_come_back_as_the_examples_and_each_batch_has_its_own(new_queue):
    queue = new_queue(9, example=collections.OrderedDict(p=Pair(0, 0), r=Record(0, "")))
    queue.put({"r": Record(3, "a"), "p": (1, 2)})
    queue.put_many({"p": Pair([4], [5]), "r": {"tags": np.array(["b"]), "x": [6]}})
    first, second = queue.get(), queue.get()
    assert type(first) is collections.OrderedDict
    assert [values(x) for x in (*first["p"], first["r"].x)] == [1, 2, 3]
    assert [values(x) for x in (second["p"].x, second["p"].y, second["r"].x)] == [4, 5, 6]
    assert (first["r"].tags, second["r"].tags) == ("a", "b")


def test_strided_big_endian_and_torch_samples_are_stored_right(new_queue):
    data = np.arange(6 * 300 * 200, dtype=np.complex64).reshape(6, 300, 200)
    queue = new_queue(4, example=data[0].T, batch_size=2)
    turned = data.transpose(0, 2, 1)
    queue.put_many(turned[2::-1].astype(">c8"))
    queue.put(torch.from_numpy(data)[3].T)
    np.testing.assert_array_equal(on_host(queue.get_many(4)), turned[[2, 1, 0, 3]])


def test_tensors_come_back_as_tensors_of_any_dtype(new_queue):
    queue = new_queue(9)
    queue.put((torch.tensor([1.5], dtype=torch.bfloat16), np.zeros((0, 2)), 1))
    queue.put((np.array([2.5], ml_dtypes.bfloat16), torch.zeros(0, 2, dtype=torch.float64), 2))
    queue.put(([3.5], np.zeros((0, 2)), torch.tensor(3)))
    halves, empty, labels = queue.get_many(3)
    assert (queue.framework, halves.dtype, empty.shape) == ("torch", torch.bfloat16, (3, 0, 2))
    assert (halves.cpu().float().tolist(), values(labels)) == ([[1.5], [2.5], [3.5]], [1, 2, 3])


def test_a_producer_may_refill_its_buffer_and_kept_batches_never_change(new_queue):
    queue, buffer, kept = new_queue(4, batch_size=2), np.empty(BIG, np.float32), []
    for i in range(40):
        buffer[:] = i
        queue.put(buffer)
        if i % 2:
            kept.append(queue.get_many(2).reshape(-1)[BIG - 1 : BIG + 1])
    assert [values(view) for view in kept] == [[i, i + 1] for i in range(0, 40, 2)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: fb.Queue(0), ValueError, "Queue: capacity is 0"),
        (lambda _: fb.Queue("9"), TypeError, "Queue: capacity is '9'"),
        (lambda _: fb.Queue(9, batch_size=0), ValueError, "Queue: batch_size is 0"),
        (lambda _: fb.Queue(9, "tpu"), ValueError, "Queue: unknown device"),
        (lambda _: fb.Queue(9, example=(1,), keep_on_host="x"), ValueError, 'names "x"'),
        (lambda queue: queue.get_many(-1), ValueError, "get_many: n is -1"),
        (lambda queue: queue.get_many(2, at_least=3), ValueError, "at_least is 3"),
        (lambda queue: queue.get("1"), TypeError, "timeout is '1'"),
        (lambda queue: queue.get_many(0), ValueError, "does not know its samples' shapes"),
        (lambda queue: queue.reserve(1), ValueError, "does not know its samples' shapes"),
        (lambda queue: queue.batches(), ValueError, "give n, or give the queue a batch_size"),
        (lambda queue: queue.close(error="why"), TypeError, "Give an exception"),
        (lambda queue: queue.put(np.broadcast_to(0, 1 << 42)), MemoryError, "cannot allocate"),
    ],
)
def test_bad_arguments_are_refused_by_name(new_queue, call, error, message):
    with pytest.raises(error, match=message):
        call(new_queue(9))


def test_a_cyclic_sample_is_refused(new_queue):
    cycle = [1]
    cycle.append(cycle)
    with pytest.raises(ValueError, match="cyclic"):
        new_queue(9).put(cycle)


def test_a_custom_mapping_keeps_each_value_under_its_own_key(new_queue):
    class Custom(collections.abc.Mapping):
        def __init__(self, items):
            self.inner = items

        def __getitem__(self, key):
            return self.inner[key]

        def __iter__(self):
            return iter(self.inner)

        def __len__(self):
            return len(self.inner)

    queue = new_queue(9, example=Custom({"x": 0, "y": 0, "z": np.zeros(1, int)}))
    queue.put(Custom({"x": 1, "y": 2, "z": [3]}))
    result = queue.get()
    assert type(result) is Custom
    assert {key: values(value) for key, value in result.items()} == {"x": 1, "y": 2, "z": [3]}


def test_arrays_inside_an_object_leaf_are_captured_too(new_queue):
    queue, buffer = new_queue(9, example=(0, None)), torch.zeros(1)
    for i in range(3):
        queue.put((i, {"last": buffer.fill_(i)}))
    assert [info["last"].item() for info in queue.get_many(3)[1]] == [0, 1, 2]


def test_large_unsigned_ids_in_a_list_stay_exact(new_queue):
    queue = new_queue(9)
    queue.put_many([2**63 + 1, 5])
    queue.put_many([7, 2**64 - 1])
    assert values(queue.get_many(4)) == [2**63 + 1, 5, 7, 2**64 - 1]


def test_a_dataloaders_batch_with_strings_can_come_first(new_queue):
    queue = new_queue(9)
    queue.put_many(torch.utils.data.default_collate([(1, "a"), (2, "b")]))
    numbers, names = queue.get_many(2)
    assert (values(numbers), names) == ([1, 2], ["a", "b"])


def test_one_samples_encodings_do_not_come_back_with_another(new_queue):
    first = collections.UserDict(ids=[1])
    first._encodings = ["a"]  # as in Hugging Face's BatchEncoding
    queue = new_queue(9, example=first)
    queue.put({"ids": [2]})
    assert (queue.get()._encodings, first._encodings) == (None, ["a"])


def test_ctrl_c_says_that_nothing_was_stored_if_it_comes_before_the_copy(new_queue):
    class Interrupted(dict):
        def __getitem__(self, key):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        new_queue(4).put_many(Interrupted(x=np.zeros(2)))
    assert caught.value.stored == 0
