"""A table's rows reach real CUDA tensors by every method, and only misses cross the bus."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from steps import noise, saw, step

import forebay as fb
import forebay.torch
import standin
from forebay._table import storage
from loading import load
from tables import FEATURES, Nodes, rows_of_nodes, tables_and_ids

every_method = pytest.mark.parametrize("method", ["staged", "direct"])


def on_gpu(array=FEATURES, device="cuda", **options):
    return fb.FeatureTable(array, device, **{"framework": "torch", **options})


def holds(tensor, expected):
    native = np.asarray(expected, expected.dtype.newbyteorder("="))
    assert (tensor.is_cuda, tensor.shape) == (True, native.shape)
    assert str(tensor.dtype) == f"torch.{native.dtype.name}"
    return native.size == 0 or saw(step(tensor), native)


@pytest.mark.filterwarnings("ignore:FeatureTable. the table is staged")
@settings(max_examples=250)
@given(
    tables_and_ids(),
    st.sampled_from(["auto", "staged", "direct"]),
    st.sampled_from([0, 0.05, 0.5, 2]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 99),
)
def test_any_method_cache_table_and_ids_give_what_numpy_gives(
    case, method, share, names_hot, ids_on_gpu, seed
):
    array, ids = case
    standin.schedule_random(seed)
    hot = np.random.default_rng(seed).integers(0, len(array), len(array)) if names_hot else None
    given_ids = torch.from_numpy(ids).cuda() if ids_on_gpu and ids.dtype.isnative else ids
    with on_gpu(array, method=method, device_cache=int(share * array.nbytes), hot=hot) as table:
        assert holds(table[given_ids], array[ids])
        assert holds(next(fb.prefetch([table.rows(given_ids)], "cuda")), array[ids])


@every_method
@pytest.mark.parametrize("ids_on_gpu", [False, True])
def test_a_bad_id_is_named_and_the_table_stays_usable(method, ids_on_gpu):
    table = on_gpu(FEATURES[:3].copy(), method=method, device_cache=20)
    for bad in (999, -1):
        ids = torch.tensor([0, bad])
        with pytest.raises(IndexError, match=f"id {bad},"):
            table[ids.cuda() if ids_on_gpu else ids]
    assert holds(table[[2, 0]], FEATURES[[2, 0]])


@every_method
def test_with_a_fifth_cached_only_the_misses_and_ids_cross_the_bus(method):
    random = np.random.default_rng(0)
    tensor = torch.from_numpy(noise(0, (10_000, 512))).clone()  # whose rows are aligned
    hottest = random.permutation(len(tensor))
    weights = 1 / np.arange(1, len(tensor) + 1) ** 0.9
    ranks = random.choice(len(tensor), 5000, p=weights / weights.sum())
    misses = (ranks >= 2000).sum()
    table = on_gpu(tensor, method=method, device_cache=tensor.nbytes // 5, hot=hottest)

    filling = standin.count("h2d_bytes")
    assert holds(table[hottest[ranks]], tensor.numpy()[hottest[ranks]])
    crossed = standin.count("h2d_bytes") - filling + 32 * standin.count("kernel_host_sectors")
    assert crossed == pytest.approx(misses * 512 + ranks.nbytes, rel=0.05)
    stats = table.stats()
    assert (stats["bus_bytes"], stats["hits"]) == (crossed, len(ranks) - misses)
    assert (stats["cached_rows"], stats["pinned"]) == (2000, method == "direct")
    assert min(stats["gather_s"], stats["upload_s"]) > 0


def test_auto_reads_directly_only_a_pinned_table_for_ids_on_the_gpu():
    ids = torch.tensor([59, 2])
    for array, direct in [(FEATURES.copy(), False), (torch.tensor(FEATURES).pin_memory(), True)]:
        table = fb.FeatureTable(array)
        assert table[ids].is_cuda
        assert not table.stats()["pinned"]
        assert holds(table[ids.cuda()], FEATURES[ids])
        assert table.stats()["pinned"] == direct


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_memmap_can_be_read_directly_when_asked(tmp_path, mode):
    np.save(tmp_path / "x.npy", FEATURES)
    table = on_gpu(np.load(tmp_path / "x.npy", mode), method="direct")
    assert holds(table[[59, 2]], FEATURES[[59, 2]])
    assert standin.count("kernel_host_bytes") > 0


def test_a_file_is_staged_with_a_warning_and_still_cached(tmp_path):
    np.save(tmp_path / "x.npy", FEATURES)
    with pytest.warns(UserWarning, match="staged, not read directly"):
        table = on_gpu(fb.open_npy(tmp_path / "x.npy", False), method="direct", device_cache=200)
    assert holds(table[[59, 2]], FEATURES[[59, 2]])
    assert table.stats()["hits"] == 1


def test_closing_gives_back_the_cache_and_the_pin():
    array = noise(0, (100, 4096))
    table = on_gpu(array, method="direct", device_cache="200KiB")
    frees, unpins = standin.count("cuMemFree"), standin.count("cuMemHostUnregister")
    assert torch.from_numpy(array).is_pinned()
    table.close()
    assert not torch.from_numpy(array).is_pinned()
    assert standin.count("cuMemFree") > frees
    assert standin.count("cuMemHostUnregister") > unpins


def test_a_fork_warns_once_of_a_pinned_table_that_it_would_copy(monkeypatch):
    monkeypatch.setattr(storage, "_HEAVY_FORK_BYTES", 400_000)
    shared = torch.from_numpy(noise(0, (100, 4096))).share_memory_()
    with (
        on_gpu(shared, method="direct"),
        on_gpu(noise(0, (100, 4096)), method="direct"),
        pytest.warns(UserWarning, match="each fork copies") as warned,
    ):
        children = [os.fork() or os._exit(0) for _ in range(2)]
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
    assert sum("FeatureTable" in str(each.message) for each in warned) == 1


def test_a_tensor_that_moves_under_a_kernel_is_still_read_whole():
    tensor = torch.from_numpy(noise(0, (40, 1 << 20))).clone()  # so large that freeing unmaps it
    table = on_gpu(tensor, method="direct")
    standin.hold_uploads(True)
    rows = next(fb.prefetch([table.rows([39, 0])], "cuda"))
    tensor.share_memory_()
    standin.hold_uploads(False)
    assert holds(rows, tensor.numpy()[[39, 0]])


def test_a_table_that_is_dropped_serves_the_batches_that_wait():
    def batches():
        table = on_gpu(FEATURES.copy(), method="direct", device_cache=200)
        standin.hold_uploads(True)
        yield from [table.rows([59, index]) for index in range(3)]

    prefetched = iter(fb.prefetch(batches, "cuda", depth=4))
    first = next(prefetched)
    standin.hold_uploads(False)
    for index, rows in enumerate([first, *prefetched]):
        assert holds(rows, FEATURES[[59, index]])


@pytest.mark.gpus(2)
@every_method
@pytest.mark.parametrize("way", ["process", "thread", "drop-in"])
def test_a_loaders_rows_use_the_cache_on_a_side_stream(method, way):
    table = on_gpu(FEATURES.copy(), "cuda:1", method=method, device_cache=12 * 20)
    if way == "drop-in":
        loader = forebay.torch.DataLoader(Nodes(table), 4, num_workers=1, device="cuda:1")
    else:
        loader = load(Nodes(table), 4, way, device="cuda:1", persistent=False)
    standin.schedule_random(1)
    with torch.cuda.stream(torch.cuda.Stream(1)):
        for first, batch in zip((0, 4, 8), loader, strict=True):
            assert holds(batch["x"], rows_of_nodes(range(first, first + 4)))
    assert table.stats()["hits"] == 24


@pytest.mark.gpus(2)
def test_the_pipeline_decides_where_rows_go():
    table = on_gpu(method="staged", device_cache=200)
    ids = np.arange(9000) % 60
    batch = {"x": table.rows(ids), "kept": table.rows([3])}
    halves = next(fb.prefetch([batch], ["cuda:0", "cuda:1"], keep_on_host="kept"))
    for index, (half, part) in enumerate(zip(halves, np.split(ids, 2), strict=True)):
        assert half["x"].device.index == index
        assert holds(half["x"], FEATURES[part])
    assert halves[0]["kept"].numpy().tolist() == [FEATURES[3].tolist()]
