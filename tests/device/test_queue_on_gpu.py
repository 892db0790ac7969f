"""What a queue moves to the device, when, and with how much memory."""

import time

import numpy as np
import pytest
import torch
from steps import noise, saw, step

import forebay as fb
import standin
from support import eventually, run_script

MB = 1 << 20


def gpu_queue(capacity, **options):
    return fb.Queue(capacity, "cuda", framework="torch", **options)


@pytest.mark.parametrize("resident", [False, True])
def test_gets_of_any_size_arrive_right_on_any_stream_under_many_schedules(resident):
    streams = [None, torch.cuda.Stream(), torch.cuda.Stream()]
    for seed in range(60):
        standin.schedule_random(seed)
        rng, rows = np.random.default_rng(seed), noise(seed, (60, 20_000))
        queue, put, taken, reads = gpu_queue(30, batch_size=8, resident=resident), 0, 0, []
        while taken < len(rows):
            more = min(int(rng.integers(1, 12)), len(rows) - put, 30 - len(queue))
            queue.put_many(rows[put : put + more])
            put += more
            with torch.cuda.stream(streams[rng.integers(3)]):
                batch = queue.get_many(int(rng.integers(1, 12)), at_least=1)
                reads.append((step(batch), rows[taken : taken + len(batch)]))
            taken += len(batch)
        assert all(saw(*read) for read in reads), seed
        assert standin.violations() == [], seed


def test_only_the_next_batches_are_uploaded_ahead_and_each_byte_once():
    queue = gpu_queue(40, batch_size=4)
    queue.put_many(noise(0, (40, MB // 4)))
    eventually(lambda: standin.count("h2d_bytes") == 2 * MB)
    time.sleep(0.05)
    assert standin.count("h2d_bytes") == 2 * MB
    queue.close()
    assert len([step(batch) for batch in queue.batches()]) == 10
    assert standin.count("h2d_bytes") == standin.count("d2d_bytes") == 10 * MB
    assert standin.count("pageable_copies") == 0


def test_reserved_rows_are_uploaded_from_where_they_were_written():
    queue = gpu_queue(4, batch_size=4, example=np.zeros(MB, np.uint8))
    with queue.reserve(4) as rows:
        rows[:] = noise(0, (4, MB))
    assert saw(step(queue.get_many(4)), noise(0, (4, MB)))
    stats = queue.stats()
    assert (stats["copy_s"], stats["pageable_bytes"], standin.count("pageable_copies")) == (0, 0, 0)


def test_keep_on_host_leaves_stay_on_the_host_and_gpu_samples_are_accepted():
    queue = gpu_queue(4, keep_on_host=["length"])
    queue.put({"x": torch.arange(3).cuda(), "length": 3})
    batch = queue.get_many(1)
    assert (batch["x"].is_cuda, batch["length"].is_cpu, queue.device) == (True, True, "cuda:0")
    assert batch["x"].cpu().tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("resident", [False, True])
def test_a_full_device_raises_and_loses_no_row(resident):
    size = (41 if resident else 96) * MB  # which no idle slot of another test fits
    rows = noise(0, (6, size))
    queue = gpu_queue(6, batch_size=1, resident=resident, example=rows[0])
    torch.empty(size, dtype=torch.uint8, device="cuda")  # so that torch has a block at hand
    standin.fail("cuMemAlloc", 2, times=-1)
    stored = 6
    try:
        queue.put_many(rows)
    except MemoryError as error:
        stored = error.stored
    assert len(queue) == stored
    assert (stored < 6) == resident
    with pytest.raises(MemoryError, match="Queue: cuda:0 has no room"):
        queue.get()
    standin.reset()
    queue.put_many(rows[stored:])
    assert all(saw(step(queue.get()), row) for row in rows)


def test_a_capturing_stream_is_refused_and_takes_nothing():
    queue, stream = gpu_queue(4), torch.cuda.Stream()
    queue.put_many(noise(0, (4, 100)))
    with torch.cuda.stream(stream):
        torch.empty(400, dtype=torch.uint8, device="cuda")
        with standin.capturing(stream.cuda_stream), pytest.raises(RuntimeError, match="CUDA graph"):
            queue.get_many(4)
        assert saw(step(queue.get_many(4)), noise(0, (4, 100)))


def test_a_resident_queue_of_three_gigabytes_needs_little_host_memory():
    run_script("""
        import numpy as np, forebay as fb
        batch = np.zeros((64, 30 * 49 * 512), np.float32)
        queue = fb.Queue(1024, "cuda", framework="torch", batch_size=64, resident=True)
        for i in range(16):
            batch[:, -1] = np.arange(64 * i, 64 * i + 64)
            queue.put_many(batch)
            assert fb.memory_stats()["host_bytes"] < 120e6, fb.memory_stats()
        assert len(queue) == 1024
        assert 0.97 < fb.memory_stats()["device_bytes"] / (16 * batch.nbytes) < 1.05
        for i in range(16):
            rows = queue.get_many(64)
            assert [rows[j, -1].item() for j in range(64)] == list(range(64 * i, 64 * i + 64))
    """)
