"""Arrays are gathered natively, and give what NumPy's indexing gives."""

import gc
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import forebay as fb
from loading import flat, listed, loader_threads, worker_pids


def gather(dataset, size, **options):
    return fb.Loader(dataset, size, device="cpu", **options)


def test_batches_are_tuples_dicts_or_bare_arrays_as_given():
    x, y = np.arange(6).reshape(3, 2), np.arange(3.0)
    ((pair), (named), (single), (bare)) = (
        next(iter(gather(each, 2)))
        for each in (fb.Arrays(x, y), fb.Arrays(self=x, label=y), fb.Arrays(x), x)
    )
    assert (type(pair), listed(pair)) == (tuple, [[[0, 1], [2, 3]], [0, 1]])
    assert (list(named), listed(named.values())) == (["self", "label"], listed(pair))
    assert (type(single), listed(single)) == (tuple, [bare.tolist()])


def test_it_is_a_dataset_in_its_own_right():
    dataset = pickle.loads(pickle.dumps(fb.Arrays(a=np.arange(3), b=[4, 5, 6])))
    assert (len(dataset), dataset[1]) == (3, {"a": 1, "b": 5})


LAYOUTS = {
    "dense": lambda a: a,
    "fortran": np.asfortranarray,
    "reversed": lambda a: np.flip(a),
    "every other": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


@settings(max_examples=200)
@given(
    st.integers(1, 70),
    st.sampled_from([(), (0,), (1,), (3,), (17,), (2, 5), (3, 1, 4), (9000,)]),
    st.sampled_from(["?", "u1", "i2", ">i2", ">f4", "f8", ">c8", "c16", ml_dtypes.bfloat16]),
    st.sampled_from(list(LAYOUTS)),
    st.integers(1, 80),
    st.integers(0, 3),
)
def test_any_layout_gives_what_indexing_gives(length, shape, dtype, layout, size, workers):
    values = np.random.default_rng(length).integers(0, 120, (length, *shape))
    array = LAYOUTS[layout](values.astype(dtype))
    dataset = fb.Arrays(array, np.arange(length))
    with gather(dataset, size, shuffle=True, workers=workers) as loader:
        batches = list(loader)
    assert sorted(flat(ids for _, ids in batches)) == list(range(length))
    for rows, ids in batches:
        assert (rows.dtype.name, rows.dtype.isnative) == (array.dtype.name, True)
        assert np.array_equal(rows, array[ids])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_threads_share_is_right(workers):
    array = np.random.default_rng(0).integers(0, 256, (300, 50_001), np.uint8)
    for rows, ids in gather(fb.Arrays(array, np.arange(300)), 128, shuffle=True, workers=workers):
        assert np.array_equal(rows, array[ids])


def test_tensors_give_tensors_whatever_their_strides_or_flags():
    tensors = [
        torch.arange(24.0).view(4, 6).T,
        torch.arange(6).bfloat16(),
        torch.arange(6.0, requires_grad=True),
        (torch.arange(6) * 1j).conj(),
        torch.rand(6, 3, 2, 2).to(memory_format=torch.channels_last),
    ]
    for *leaves, ids in gather(fb.Arrays(*tensors, np.arange(6)), 4, shuffle=True):
        assert all(torch.equal(leaf, each[ids]) for leaf, each in zip(leaves, tensors, strict=True))


def test_no_process_python_thread_or_indexing_is_involved(monkeypatch):
    monkeypatch.setattr(fb.Arrays, "__getitem__", None)
    before = worker_pids() | loader_threads()
    with gather(fb.Arrays(np.arange(9)), 2, workers=2) as loader:
        batches = iter(loader)
        assert worker_pids() | loader_threads() <= before
        assert len(list(batches)) == 5


def test_windows_over_a_read_only_memmap_cost_no_copy_and_leave_the_file_alone(tmp_path):
    path, count = tmp_path / "tokens.bin", 1 << 20
    tokens = np.arange(count).astype(np.uint16)
    tokens.tofile(path)
    windows = sliding_window_view(np.memmap(path, np.uint16, "r"), count // 2)  # 512 GiB if copied
    dataset = fb.Arrays(windows, np.arange(len(windows)))
    rows, ids = next(iter(gather(dataset, 3, shuffle=True)))
    assert type(rows) is np.ndarray
    assert np.array_equal(rows, windows[ids])
    rows[:] = 0
    assert path.read_bytes() == tokens.tobytes()


def test_the_arrays_are_not_copied_and_may_be_dropped_or_pointed_elsewhere():
    array, tensor = np.zeros((64, 1 << 14)), torch.zeros(64, 1 << 14)
    loader = gather(fb.Arrays(array, tensor), 2)
    array += 1
    tensor += 1
    batches = iter(loader)
    tensor.data = torch.zeros(1)
    del array, tensor, loader
    gc.collect()
    assert all(x.all() and y.all() and y.shape == x.shape for x, y in batches)


def test_with_collate_pad_strings_or_its_own_indexing_it_is_a_python_dataset():
    class Doubled(fb.Arrays):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[0]

    assert flat(gather(Doubled(np.arange(3)), 2)) == [0, 2, 4]
    assert list(gather(fb.Arrays(np.arange(3)), 2, collate=len)) == [2, 1]
    ((padded,),) = gather(fb.Arrays([[1], [2, 3]]), 2, pad=0)
    assert padded.tolist() == [[1, 0], [2, 3]]
    (batch,) = gather(fb.Arrays(name=["a", "b"], n=np.arange(2)), 2)
    assert (batch["name"], batch["n"].tolist()) == (["a", "b"], [0, 1])


def test_a_list_of_strings_and_numbers_is_not_turned_into_strings():
    assert [each for (each,) in fb.Arrays([1, "a"])] == [1, "a"]


def test_a_masked_array_is_never_delivered_without_its_mask():
    with pytest.raises(TypeError, match="MaskedArray"):
        list(gather(fb.Arrays(np.ma.masked_equal(np.eye(2), 0)), 2))


def test_no_rows_give_no_batches():
    loader = gather(fb.Arrays(np.empty((0, 3))), 2, shuffle=True)
    assert (len(loader), list(loader), list(loader)) == (0, [], [])


@pytest.mark.parametrize(
    ("make", "kind", "text"),
    [
        (lambda: fb.Arrays(), TypeError, "one or more"),
        (lambda: fb.Arrays([1], y=[1]), TypeError, "all by position or all by name"),
        (lambda: fb.Arrays(x=[1], y=[1, 2]), ValueError, '"x" has 1, "y" has 2'),
        (lambda: fb.Arrays(np.array(1)), TypeError, "no first axis"),
        (lambda: fb.Arrays("x.npy"), TypeError, "open_npy"),
        (lambda: fb.Arrays(torch.ones(1, device="meta")), TypeError, "is on meta"),
    ],
)
def test_what_is_no_set_of_arrays_is_refused(make, kind, text):
    with pytest.raises(kind, match=f"^Arrays: .*{text}"):
        make()


def test_the_next_epoch_follows_a_tensor_that_torch_has_moved():
    tensor = torch.zeros(256, 4)
    with fb.Loader(fb.Arrays(tensor), 1, depth=1, device="cpu") as loader:
        assert len(list(loader)) == 256
        tensor.share_memory_().fill_(1)  # as pickling it for a spawned worker does
        assert all(bool((batch == 1).all()) for (batch,) in loader)
