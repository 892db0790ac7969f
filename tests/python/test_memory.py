"""The pool reuses, stays bounded and gives back; sizes are read as people write them."""

import numpy as np
import pytest

import forebay as fb
from support import run_script

PRELUDE = """
        import itertools, resource, time, numpy as np, forebay as fb
        MB = 1 << 20
        stat = lambda name: fb.memory_stats()[name]
"""


def test_steady_state_holds_depth_plus_two_batches_and_faults_in_nothing():
    run_script(f"""{PRELUDE}
        faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        pipeline = fb.prefetch([np.ones(20 * MB, np.uint8)] * 50, "cpu", depth=2)
        warm = list(itertools.islice(pipeline, 4))
        del warm
        for batch in pipeline: pass
        del batch
        blocks, before = stat("host_allocations"), faults()
        for epoch in range(3):
            for batch in pipeline: pass
        assert stat("host_allocations") == blocks
        assert faults() - before < 1000, faults() - before
        assert stat("pinned_bytes") == stat("device_bytes") == 0
    """)
    run_script(f"""{PRELUDE}
        for batch in fb.prefetch([np.ones(20 * MB, np.uint8)] * 50, "cpu", depth=2):
            time.sleep(0.005)
        assert stat("host_bytes") <= 4 * 20 * MB
    """)


def test_keeping_the_labels_keeps_only_the_labels_and_idle_blocks_go_back():
    run_script(f"""{PRELUDE}
        source = [(np.ones(MB), np.arange(64))] * 50
        labels = [label for _, label in fb.prefetch(source, "cpu")]
        deadline = time.monotonic() + 30
        while stat("host_bytes") > 0:
            assert time.monotonic() < deadline, fb.memory_stats()
            time.sleep(0.1)
        assert all(label.sum() == 2016 for label in labels)
    """)


def test_ragged_batches_settle_on_a_bounded_set_of_blocks():
    run_script(f"""{PRELUDE}
        data = np.ones(8 * MB, np.uint8)
        sizes = np.random.default_rng(0).integers(MB // 8, 8 * MB, 1500)
        for i, batch in enumerate(fb.prefetch((data[:n] for n in sizes), "cpu", depth=2)):
            assert stat("host_bytes") <= 14 * 8 * MB
            if i == 500: blocks = stat("host_allocations")
        assert stat("host_allocations") - blocks <= 30, stat("host_allocations") - blocks
    """)


@pytest.fixture
def restored_limit():
    limit = fb.memory_stats()["pinned_limit"]
    yield
    fb.set_pinned_limit(limit)


@pytest.mark.usefixtures("restored_limit")
@pytest.mark.parametrize(
    ("size", "expected"),
    [(0, 0), (np.int64(4096), 4096), (2e9, 2 * 10**9), ("2GiB", 2 << 30), (" 1.5 mb", 1_500_000)],
)
def test_sizes_are_numbers_or_strings(size, expected):
    fb.set_pinned_limit(size)
    assert fb.memory_stats()["pinned_limit"] == expected


@pytest.mark.parametrize("size", [-1, "lots", "2 GiBs", "", float("nan"), 1 << 70, None, True])
def test_a_bad_size_is_refused_and_changes_nothing(size):
    limit = fb.memory_stats()["pinned_limit"]
    with pytest.raises((TypeError, ValueError), match=r"set_pinned_limit: .* is not a size.*2GiB"):
        fb.set_pinned_limit(size)
    assert fb.memory_stats()["pinned_limit"] == limit


def test_the_environment_sets_the_limit_and_local_ranks_share_the_default():
    script = "import forebay as fb; print(fb.memory_stats()['pinned_limit'])"
    assert run_script(script, FOREBAY_PINNED_LIMIT="3MiB") == str(3 << 20)
    assert int(run_script(script, LOCAL_WORLD_SIZE="4")) == int(run_script(script)) // 4


def test_a_bad_limit_in_the_environment_is_named():
    script = """
        import forebay as fb
        try: list(fb.prefetch([1], "cpu"))
        except ValueError as error: print(error)
    """
    output = run_script(script, FOREBAY_PINNED_LIMIT="plenty")
    assert output.startswith('FOREBAY_PINNED_LIMIT: "plenty" is not a size')


@pytest.mark.parametrize("producers", [1, 4])
def test_a_queue_holds_its_capacity_plus_three_batches_and_faults_in_nothing(producers):
    run_script(f"""{PRELUDE}
        import threading
        faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        batch = np.ones((8, MB // 2), np.uint8), np.ones((8, 30), np.float32)
        queue = fb.Queue(32, "cpu", batch_size=8)
        def produce():
            for _ in range(500 // {producers}): queue.put_many(batch)
        for _ in range({producers}): threading.Thread(target=produce).start()
        for i in range(500):
            taken = queue.get_many(8)
            while i < 10 and len(queue) < 32: time.sleep(0.001)
            assert stat("host_bytes") <= (4 + 3) * (4 * MB + 65536)
            if i == 10: blocks, before = stat("host_allocations"), faults()
        assert stat("host_allocations") - blocks <= 2  # the last of those batches, with its labels
        assert faults() - before < 1500
    """)
