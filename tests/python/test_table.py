"""`table[ids]` is NumPy's indexing, for any table and any ids."""

import copy
import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import forebay as fb
from forebay._transfer.packer import Packer
from support import random_tensor, raw_bytes, run_script, take_under_interrupts, torch_dtypes
from tables import FEATURES, tables_and_ids


def on_cpu(array=FEATURES, **options):
    return fb.FeatureTable(array, "cpu", **options)


@settings(max_examples=150)
@given(tables_and_ids(), st.sampled_from(["auto", "staged", "direct"]), st.integers(0, 10_000))
def test_any_table_and_ids_give_what_numpy_gives(case, method, cache):
    array, ids = case
    table = on_cpu(array, method=method, device_cache=cache)
    expected = np.asarray(array[ids], array.dtype.newbyteorder("="))
    assert_array_equal(table[ids], expected, strict=True)
    assert_array_equal(np.asarray(table.rows(ids)), expected, strict=True)


@pytest.mark.parametrize("width", [1, 16, 100, 1024])
def test_a_large_gather_is_whole_and_reuses_its_memory(width):
    random = np.random.default_rng(width)
    array = random.random((2000, width), np.float32)
    ids = random.integers(0, 2000, min(100_000, 4_500_000 // width))
    table = on_cpu(array)
    assert np.array_equal(table[ids], array[ids])
    before = fb.memory_stats()["host_allocations"]
    for _ in range(3):
        table[ids]
    assert fb.memory_stats()["host_allocations"] == before


@pytest.mark.parametrize(
    "ids",
    [3, np.int32(3), [], [[1, 2], [3, 4]], range(5, 9), slice(None, None, -7), np.array([])],
    ids=repr,
)
def test_ids_may_be_plain_python(ids):
    expected = FEATURES[ids] if np.size(ids) else FEATURES[:0]
    assert_array_equal(on_cpu()[ids], expected, strict=True)


def test_rows_are_the_tables_kind_or_else_the_ids():
    ids, tensor = np.array([5, 1]), torch.from_numpy(FEATURES)
    strided = torch.tensor([5, 0, 1], dtype=torch.int32)[::2]
    for table, given_ids, kind in [
        (on_cpu(), ids, np.ndarray),
        (on_cpu(), strided, torch.Tensor),
        (on_cpu(framework="numpy"), strided, np.ndarray),
        (on_cpu(framework="torch"), ids, torch.Tensor),
        (on_cpu(torch.nn.Parameter(tensor)), ids, torch.Tensor),
        (on_cpu(tensor, framework="numpy"), ids, np.ndarray),
        (on_cpu(FEATURES.tolist()), ids, np.ndarray),
    ]:
        rows = table[given_ids]
        assert type(rows) is kind
        assert_array_equal(rows, FEATURES[ids])
        assert (table.device, table.shape, len(table)) == ("cpu", (60, 5), 60)


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_every_dtype_of_torch_comes_through():
    for dtype in torch_dtypes():
        tensor = random_tensor(dtype, 24).view(6, 4)
        rows = on_cpu(tensor)[[5, 0]]
        assert rows.dtype is dtype
        assert raw_bytes(rows) == raw_bytes(tensor[5]) + raw_bytes(tensor[0])


@pytest.mark.parametrize(
    "dtype", [bool, ml_dtypes.bfloat16, np.longdouble, ">U3", "M8[s]", "i2,>f8"], ids=str
)
def test_any_dtype_of_numpy_comes_through(dtype):
    array, ids = np.arange(24).reshape(8, 3).astype(dtype), torch.tensor([7, 0]).numpy()
    table = on_cpu(array)
    assert_array_equal(table[ids], array[ids], strict=True)
    assert_array_equal(next(fb.prefetch([table.rows(ids)], "cpu")), array[ids], strict=True)


def test_tables_with_nothing_in_them_work():
    assert on_cpu(np.empty((0, 3)))[[]].shape == (0, 3)
    assert on_cpu(np.empty((4, 0)))[[3, 3]].shape == (2, 0)
    for array in (np.empty((0, 3)), np.empty((4, 0))):
        with pytest.raises(IndexError, match="id 4,"):
            on_cpu(array)[[4]]


def resident_bytes(kind):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(kind)) * 1024


@pytest.mark.parametrize("id_type", [np.int32, np.int64])
@pytest.mark.parametrize("way", ["memmap", "path", "uncached"])
def test_a_row_past_two_billion_elements_is_read_without_copying_the_file(tmp_path, way, id_type):
    path = tmp_path / "sparse.npy"
    written = np.lib.format.open_memmap(path, "w+", np.uint16, (262_144, 8960))
    written[255_999] = np.arange(8960)
    written.flush()
    before = resident_bytes("RssAnon")
    sources = {"memmap": np.load(path, "r"), "path": path, "uncached": fb.open_npy(path, False)}
    table = on_cpu(sources[way])
    ids = np.array([255_999, 3], id_type)
    rows = table[ids]
    assert_array_equal(rows, [np.arange(8960), np.zeros(8960)])
    assert resident_bytes("RssAnon") - before < 50e6
    rows[:] = 1
    assert_array_equal(table[ids], written[ids])
    assert written[3].max() == 0


def test_an_uncached_file_needs_no_more_memory_at_ten_times_the_size(tmp_path):
    script = """
        import ctypes, mmap, os, resource
        import numpy as np
        import forebay as fb

        def cached_bytes(path):
            mapped = np.memmap(path, np.uint8, "r")
            pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
            at, size = ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(len(mapped))
            assert ctypes.CDLL(None).mincore(at, size, ctypes.c_void_p(pages.ctypes.data)) == 0
            return int((pages & 1).sum()) * mmap.PAGESIZE

        for rows in (250_000, 2_500_000):
            path = os.path.join(os.environ["FOLDER"], f"{rows}.npy")
            np.lib.format.open_memmap(path, "w+", np.float32, (rows, 256))
            with fb.FeatureTable(fb.open_npy(path, page_cache=False), "cpu") as table:
                for ids in np.random.default_rng(0).integers(0, rows, (5, 2000)):
                    assert table[ids].shape == (2000, 256)
            peak = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
            print(int(peak) * 1024 + cached_bytes(path))
    """
    small, large = map(int, run_script(script, FOLDER=str(tmp_path)).split())
    assert large - small < 4e6  # the rows read are 10 MB, and their pages 40 MB


@pytest.mark.parametrize(
    ("ids", "named"),
    [
        ([0, 999], 999),
        (3, 3),
        (np.array([[0], [-1]], np.int8), -1),
        (torch.tensor([-3], dtype=torch.int32), -3),
        (np.array([2**32]), 2**32),
        (np.array([1, 2**64 - 1], np.uint64), 2**64 - 1),
        ([0, 10**30], 10**30),
        ([2**63, -1], 2**63),
    ],
    ids=str,
)
def test_a_bad_id_is_named_and_the_table_stays_usable(ids, named):
    table = on_cpu(FEATURES[:3])
    for use in (table.__getitem__, table.rows, lambda hot: on_cpu(FEATURES[:3], hot=hot)):
        with pytest.raises(IndexError, match=f"FeatureTable.*id {named}, .* 3 rows"):
            use(ids)
    assert_array_equal(table[[2]], FEATURES[[2]])


@pytest.mark.parametrize(
    "ids",
    [
        1.0,
        True,
        None,
        "1",
        [1.5],
        [[1], [1, 2]],
        np.ones(60, bool),
        np.ma.array([1], mask=True),
        torch.ones(2, dtype=torch.bfloat16),
        torch.ones(60, dtype=torch.bool),
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_ids_that_are_not_integers_are_refused(ids):
    for use in (on_cpu().__getitem__, on_cpu().rows):
        with pytest.raises(TypeError, match=r"FeatureTable.* ids"):
            use(ids)


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: on_cpu()[1, 2], TypeError, "first axis"),
        (lambda: on_cpu(on_cpu()), TypeError, "given a table"),
        (lambda: on_cpu(3), TypeError, "no first axis"),
        (lambda: on_cpu(np.array([None])), TypeError, "Python objects"),
        (lambda: on_cpu(np.ma.zeros(3)), TypeError, "mask"),
        (lambda: on_cpu(torch.eye(2).to_sparse()), TypeError, "dense"),
        (lambda: on_cpu("no such file.npy"), FileNotFoundError, "no such file"),
        (lambda: on_cpu(np.ones(2, np.longdouble), framework="torch"), TypeError, "torch lacks"),
        (lambda: on_cpu(method="fast"), ValueError, "method is 'fast'"),
        (lambda: on_cpu(device_cache=-1), ValueError, "device_cache"),
        (lambda: on_cpu(device_cache=None), TypeError, "device_cache"),
        (lambda: fb.FeatureTable(FEATURES, ["cpu", "cpu"]), ValueError, "one device"),
        (lambda: fb.FeatureTable(FEATURES, "cuda"), RuntimeError, "FeatureTable"),
    ],
)
def test_a_wrong_argument_is_explained(make, kind, words):
    with pytest.raises(kind, match=words):
        make()


def test_a_file_that_shrinks_gives_an_error(tmp_path):
    np.save(tmp_path / "x.npy", FEATURES)
    table = on_cpu(tmp_path / "x.npy")
    os.truncate(tmp_path / "x.npy", 200)
    with pytest.raises(OSError, match=r"x\.npy"):
        table[[59]]


def test_a_tensor_whose_memory_has_moved_is_refused_and_never_read():
    tensor = torch.from_numpy(FEATURES).clone()
    table = on_cpu(tensor)
    early = table.rows([1])
    tensor.share_memory_()
    for use in (
        lambda: table[[1]],
        lambda: table.rows([1]),
        lambda: pickle.dumps(table),
        lambda: np.asarray(early),
        lambda: next(fb.prefetch([early], "cpu")),
    ):
        with pytest.raises(RuntimeError, match=r"has moved.*share_memory_\(\) first"):
            use()
    assert_array_equal(on_cpu(tensor)[[1]], FEATURES[[1]])


def test_threads_and_ctrl_c_never_get_another_calls_rows():
    table = on_cpu(np.arange(5000))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda id: int(table[id]), range(500))) == list(range(500))
    asked = []

    def is_right():
        asked.append(len(asked) % 5000)
        return table[asked[-1]] == asked[-1]

    assert all(take_under_interrupts(is_right, 3000))


def test_stats_count_every_gather_and_outlast_the_table():
    with on_cpu() as table:
        table[[1, 2]]
        list(fb.prefetch([table.rows([3])], "cpu"))
    stats = table.stats()
    assert [stats[key] for key in ("batches", "rows", "bytes", "bus_bytes")] == [2, 3, 60, 0]
    assert stats["gather_s"] > stats["upload_s"] == 0
    assert {"consumer_wait_s", "producer_wait_s", "source_s", "elapsed_s"} <= stats.keys()


@pytest.mark.parametrize("closes", [True, False])
def test_the_array_is_held_until_the_table_is_closed_or_dropped(closes):
    array = FEATURES.copy()
    table, alive = on_cpu(array), weakref.ref(array)
    del array
    rows = table[np.zeros(10_000, int)]
    assert alive() is not None
    if closes:
        table.close()
        table.close()
        for use in (table.__getitem__, table.rows):
            with pytest.raises(fb.Closed, match="table is closed"):
                use([1])
    else:
        gc.disable()
        del table
        gc.enable()
    assert alive() is None
    assert_array_equal(rows[-1], FEATURES[0])


def test_a_gather_that_another_thread_closes_the_table_under_raises_closed(monkeypatch):
    table, pack = on_cpu(), Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *given: (pack(*given), table.close())[0])
    with pytest.raises(fb.Closed, match="table is closed"):
        table[[1]]


def test_a_table_pickles_without_its_rows():
    table = on_cpu(np.zeros((1000, 1000)))
    data = pickle.dumps(table)
    assert len(data) < 1000
    assert pickle.loads(data) is copy.deepcopy(table) is table
    del table
    orphan = pickle.loads(data)
    assert orphan.rows([1]).shape == (1, 1000)
    with pytest.raises(RuntimeError, match="never pickled"):
        orphan[[1]]


def test_a_dataset_in_another_kind_of_file_is_not_read_whole(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        rows = file.create_dataset("rows", (1 << 40, 4), "f4", chunks=(8, 4))
        with pytest.raises(TypeError, match=r"would be read whole.*\.npy"):
            fb.FeatureTable(rows, "cpu")
