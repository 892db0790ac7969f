"""One copy, reused blocks, and batches that are the user's to keep."""

import os
import resource

import numpy as np
import pytest
import torch

import forebay as fb
from loading import MAIN_WAYS, PRELUDE, WIDE, Made, copied_bytes, flat, is_wide, load, wide
from support import run_script

MB = 1 << 20


def source(way, length, make=wide):
    if way == "native":
        return np.stack([make(index) for index in range(length)]), "thread"
    return Made(length, make), way


every_way = pytest.mark.parametrize("way", [*MAIN_WAYS, "native"])


@every_way
@pytest.mark.parametrize(
    "make", [wide, lambda i: torch.from_numpy(wide(i))], ids=["numpy", "torch"]
)
def test_a_sample_is_copied_once(way, make):
    dataset, way = source(way, 22, make)
    with load(dataset, 4, way, persistent=False) as loader:
        assert len(list(loader)) == 6
        assert copied_bytes(loader) == loader.stats()["bytes"] == 22 * WIDE * 4


@every_way
def test_steady_state_maps_no_new_block(way):
    dataset, way = source(way, 40)
    before = fb.memory_stats()["host_allocations"]
    with load(dataset, 4, way, depth=3, persistent=True) as loader:
        for _ in range(30):
            for _batch in loader:
                pass
    # When the working set is first reached depends on timing, but its size does not.
    assert fb.memory_stats()["host_allocations"] - before <= 2 * (3 + 2)


@every_way
def test_kept_batches_and_views_never_change_and_may_be_changed(way):
    dataset, way = source(way, 30)
    with load(dataset, 2, way) as loader:
        views = [batch[:, -1] for batch in loader]
        for batch in loader:
            batch[:] = -1
        kept = list(loader)
    assert flat(views) == list(range(30))
    assert all(is_wide(batch, [2 * i, 2 * i + 1]) for i, batch in enumerate(kept))


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_keeping_the_labels_keeps_only_the_labels(way):
    before = fb.memory_stats()["host_allocations"]
    with load(Made(200, lambda index: (wide(index), index)), 2, way, depth=2) as loader:
        labels = [labels for _, labels in loader]
    assert flat(labels) == list(range(200))
    assert fb.memory_stats()["host_allocations"] - before <= 2 * (2 + 2)


@pytest.mark.parametrize(("count", "make"), [(5000, np.array), (1200, wide)], ids=["small", "big"])
def test_many_batches_can_be_kept_with_few_descriptors(count, make):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with load(Made(count, make), 1) as loader:
            batches = iter(loader)
            before = len(os.listdir("/proc/self/fd"))
            kept = list(batches)
            grown = len(os.listdir("/proc/self/fd")) - before
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert grown <= (128 if make is wide else 16)
    assert all((batch == index).all() for index, batch in enumerate(kept))


def test_new_workers_each_epoch_leak_no_descriptor():
    run_script(f"""{PRELUDE}
        loader = load(Made(4, wide), 2, persistent=False)
        for _ in range(40):
            for batch in loader: pass
        deadline = time.monotonic() + 30
        while len(os.listdir("/proc/self/fd")) > 30:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    """)


def test_a_batch_of_100_megabytes_does_not_go_through_dev_shm():
    dataset = Made(400, wide)
    with load(dataset, 400, workers=1, persistent=False) as loader:
        (batch,) = loader
    with open("/proc/self/maps") as maps:
        spans = {line: [int(end, 16) for end in line.split()[0].split("-")] for line in maps}
    (line,) = (line for line, (low, high) in spans.items() if low <= batch.ctypes.data < high)
    assert "/memfd:" in line
    assert (batch == np.arange(400)[:, None]).all()


@pytest.mark.parametrize("way", ["process", "thread"])
def test_memory_stays_bounded_when_sizes_vary_widely(way):
    run_script(f"""{PRELUDE}
        sizes = (2 ** np.random.default_rng(0).uniform(4, 22, 400)).astype(int)
        sizes[0] = 1 << 22
        dataset = Made(400, lambda index: np.full(sizes[index], index % 256, np.uint8))
        with load(dataset, 1, {way!r}) as loader:
            for index, batch in enumerate(loader):
                assert batch.shape == (1, sizes[index]) and (batch == index % 256).all()
                assert fb.memory_stats()["host_bytes"] <= 3 * (4 + 2) << 22
    """)


@every_way
def test_a_batch_that_is_kept_across_a_fork_stays_intact_while_the_parent_goes_on(way):
    dataset, way = source(way, 40)
    with load(dataset, 2, way) as loader:
        batches = iter(loader)
        batch = next(batches)
        wait, go = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.close(go)
                os.read(wait, 1)
                os._exit(not is_wide(batch, [0, 1]))
            finally:
                os._exit(2)
        del batch
        try:
            assert all(is_wide(each, [2 * i, 2 * i + 1]) for i, each in enumerate(batches, 1))
        finally:
            os.close(wait), os.close(go)
        assert os.waitpid(child, 0)[1] == 0


def test_batches_can_be_the_dataset_of_another_loaders_workers():
    first = load(Made(8, wide), 2)
    with load([batch[0] for batch in first], 1, persistent=True) as second:
        list(second)
        second.dataset[:] = [None] * 4  # the workers' copies are the only ones now
        for _ in range(3):
            list(first)
        second.set_epoch(0)
        assert is_wide(np.concatenate(list(second)), [0, 2, 4, 6])


def test_the_order_costs_a_worker_no_memory():
    run_script(f"""{PRELUDE}
        def private_megabytes(_samples):
            with open("/proc/self/smaps_rollup") as file:
                return sum(int(line.split()[1]) for line in file if "Private_Dirty" in line) >> 10
        def most(length):
            batches = iter(load(Made(length), 1000, shuffle=True, collate=private_megabytes))
            return max(next(batches) for _ in range(100))
        assert most(10**9) <= most(10**5) + 4
    """)
