"""`table.rows(ids)` in a batch arrives as `table[ids]` would."""

import functools
import os
import signal
import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import forebay as fb
import forebay.torch
from loading import MAIN_WAYS, Made, Opaque, load
from support import eventually
from tables import FEATURES, Nodes, rows_of_nodes


@pytest.fixture
def table():
    with fb.FeatureTable(FEATURES, "cpu") as made:
        yield made


def assert_epoch(batches, kind=np.ndarray):
    seen = []
    for batch in batches:
        assert type(batch["x"]) is kind
        assert_array_equal(batch["x"], rows_of_nodes(batch["id"]))
        seen += batch["id"].tolist()
    assert seen == list(range(12))


@pytest.mark.parametrize("options", [{"depth": 0}, {"depth": 3}, {"borrow": True}], ids=str)
def test_prefetch_gathers_rows_though_the_source_reuses_its_ids(table, options):
    def batches():
        ids = np.empty(3, np.int64)
        for first in range(5):
            ids[:] = first, 59, 7
            rows = table.rows(ids)
            ids[:] = 0
            yield {"x": rows, "again": [rows], "y": torch.tensor(first), "none": table.rows([])}

    for first, batch in enumerate(fb.prefetch(batches, "cpu", **options)):
        for rows in (batch["x"], batch["again"][0]):
            assert torch.equal(rows, torch.from_numpy(FEATURES[[first, 59, 7]]))
        assert batch["none"].shape == (0, 5)
    assert first == 4


@pytest.mark.parametrize("depth", [0, 2])
def test_rows_are_gathered_as_far_ahead_as_the_depth_says(table, depth):
    deferred = [table.rows([index]) for index in range(9)]
    assert table.stats()["rows"] == 0
    batches = iter(fb.prefetch(deferred, "cpu", depth=depth))
    next(batches)
    eventually(lambda: table.stats()["rows"] == 1 + depth)


def test_rows_keep_their_table_alive_but_not_open():
    def rows_of_a_lost_table():
        return fb.FeatureTable(FEATURES.copy(), "cpu").rows([4])

    with fb.FeatureTable(FEATURES, "cpu") as closed:
        late = closed.rows([4])
    batches = iter(fb.prefetch([late, rows_of_a_lost_table()], "cpu"))
    with pytest.raises(RuntimeError, match="FeatureTable that is closed"):
        next(batches)
    assert_array_equal(next(batches), FEATURES[[4]])


@pytest.mark.parametrize("way", [*MAIN_WAYS, "spawn"])
def test_a_loaders_samples_are_gathered_once_a_batch_by_the_parent(table, way):
    with load(Nodes(table), 4, way, persistent=False) as loader:
        assert_epoch(loader)
    assert (table.stats()["batches"], table.stats()["rows"]) == (3, 36)


@pytest.mark.parametrize("way", ["process", "spawn"])
def test_a_worker_may_index_a_table_that_it_can_reach(tmp_path, table, way):
    np.save(tmp_path / "x.npy", FEATURES)
    reachable = table if way == "process" else fb.FeatureTable(tmp_path / "x.npy", "cpu")
    with load(Nodes(reachable, now=True), 4, way) as loader:
        assert_epoch(loader)


def test_a_tensor_that_moves_as_it_is_sent_to_a_worker_is_not_read_where_it_was():
    tensor = torch.from_numpy(FEATURES).clone()
    dataset = Nodes(fb.FeatureTable(tensor, "cpu"))
    dataset.tensor = tensor  # which is pickled after the table
    with pytest.raises(RuntimeError, match="has moved"), load(dataset, 4, "spawn") as loader:
        list(loader)


def test_a_table_that_a_worker_makes_is_gathered_there():
    opened = functools.cache(lambda: Nodes(fb.FeatureTable(FEATURES, "cpu")))
    with load(Made(12, lambda index: opened()[index]), 4, framework="torch") as loader:
        assert_epoch(loader, torch.Tensor)


def test_a_collate_function_may_defer_many_rows_inside_any_object(table):
    def collate(samples):
        rows = table.rows(np.repeat(samples, 10_000))
        return rows, Opaque(table.rows(samples))

    with load(range(6), 3, collate=collate) as loader:
        for first, (rows, hidden) in zip((0, 3), loader, strict=True):
            expected = FEATURES[first : first + 3]
            assert np.array_equal(rows, np.repeat(expected, 10_000, 0))
            assert_array_equal(*vars(hidden).values(), expected, strict=True)


@pytest.mark.parametrize("way", ["process", "inline"])
def test_unlike_rows_are_collated_as_arrays_would_be(table, way):
    other = fb.FeatureTable(-FEATURES, "cpu")
    mixed = Made(2, lambda index: (table, other)[index].rows(3))
    assert_array_equal(next(iter(load(mixed, 2, way))), [FEATURES[3], -FEATURES[3]])
    ragged = Made(2, lambda index: table.rows([3, 4][: index + 1]))
    padded = [[FEATURES[3], np.full(5, -1)], FEATURES[3:5]]
    assert_array_equal(next(iter(load(ragged, 2, way, pad=-1))), padded)
    with pytest.raises(RuntimeError, match=r"shape \(2, 5\) in sample 1"):
        next(iter(load(ragged, 2, way)))


def test_a_bad_id_in_a_worker_fails_only_its_sample(table):
    dataset = Made(4, lambda index: table.rows(999 if index == 1 else index))
    with load(dataset, 2) as loader:
        batches = iter(loader)
        with pytest.raises(IndexError, match=r"sample 1 .*id 999"):
            next(batches)
        assert_array_equal(next(batches), FEATURES[2:4])


@pytest.mark.parametrize("loader_type", [fb.Loader, forebay.torch.DataLoader])
def test_rows_of_a_table_that_the_parent_closed_fail_each_batch_in_turn(table, loader_type):
    late = table.rows([1])
    table.close()
    options = {"workers": 1, "device": "cpu"} if loader_type is fb.Loader else {"num_workers": 1}
    batches = iter(loader_type([late, late, np.ones((1, 5))], 1, **options))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="FeatureTable that is closed"):
            next(batches)
    assert [batch.tolist() for batch in batches] == [[[[1] * 5]]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_drop_in_gives_tensors(table, workers, device):
    loader = functools.partial(forebay.torch.DataLoader, num_workers=workers, device=device)
    assert_epoch(loader(Nodes(table), 4), torch.Tensor)
    assert table.stats()["batches"] == 3
    [unbatched] = loader([table.rows([2, 1])], None)
    [collated] = loader([2, 1], 2, collate_fn=lambda ids: table.rows(torch.tensor(ids)))
    for rows in (unbatched, collated):
        assert torch.equal(rows, torch.from_numpy(FEATURES[[2, 1]]))


def test_rows_come_through_torchs_own_workers_to_prefetch(table):
    loader = torch.utils.data.DataLoader(Nodes(table), 4, num_workers=1)
    assert_epoch(fb.prefetch(loader, "cpu"), torch.Tensor)
    assert table.stats()["batches"] == 3


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_ctrl_c_ends_a_long_gather_and_a_pipeline_tries_it_again(tmp_path, in_pipeline):
    def interrupt():
        eventually(lambda: table.stats()["gather_s"] > 0)  # the ids have been checked
        os.kill(os.getpid(), signal.SIGINT)

    np.lib.format.open_memmap(path := tmp_path / "x.npy", "w+", np.uint8, (1 << 30,))
    table = fb.FeatureTable(fb.open_npy(path, page_cache=False), "cpu")
    ids = np.arange(4_000_000) * 65_537 % len(table)  # as many reads
    batches = iter(fb.prefetch([table.rows(ids)], "cpu", depth=0))
    take = batches.__next__ if in_pipeline else lambda: table[ids]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threading.Thread(target=interrupt).start()
            take()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert table.stats()["batches"] == 0
    os.truncate(path, 128)
    with pytest.raises(OSError, match=r"x\.npy"):
        take()


def test_a_queue_gathers_rows_as_they_are_put(table):
    with fb.Queue(4, "cpu") as queue:
        queue.put({"x": table.rows(5)})
        queue.put_many({"x": table.rows([6, 7])})
        assert_array_equal(queue.get_many(3)["x"], FEATURES[5:8])


def test_a_forked_child_may_run_a_pipeline_of_its_own(table):
    table[[1]]
    if (child := os.fork()) == 0:
        try:
            rows = next(fb.prefetch([table.rows([3])], "cpu"))
            right = np.array_equal(rows, table[[3]]) and np.array_equal(rows, FEATURES[[3]])
            table.close()
            os._exit(0 if right else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(table[[1]], FEATURES[[1]])
