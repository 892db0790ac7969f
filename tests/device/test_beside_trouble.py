"""Pipelines beside a graph capture, on a failed GPU, and on an accelerator that is not NVIDIA's."""

import itertools
import threading

import numpy as np
import pytest
import torch
from steps import current_stream, noise, saw, step

import forebay as fb
import forebay.torch
import standin
from support import eventually, run_script


class Growing:
    """Each sample is larger than the last, so that it needs a new block, a pin and a slot."""

    def __init__(self, allowed=None):
        self.allowed = allowed

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError
        if index and self.allowed:
            self.allowed.wait()
        return noise(index, 333_333 * (1 + 2 * index))


@pytest.mark.parametrize("way", ["prefetch", "loader", "list"])
def test_pinning_and_uploading_go_on_during_a_capture_and_both_survive(way):
    dataset, side = Growing(threading.Event()), torch.cuda.Stream()
    pipeline = {
        "prefetch": lambda: fb.prefetch(dataset, "cuda"),
        "loader": lambda: fb.Loader(dataset, 1, mode="thread", workers=1, device="cuda"),
        "list": lambda: fb.prefetch(dataset, [1, 0]),
    }[way]()
    batches = iter(pipeline)
    first = next(batches)
    with standin.capturing(side.cuda_stream):  # which raises if the capture was ruined
        dataset.allowed.set()
        eventually(lambda: standin.count("h2d_bytes") >= sum(dataset[i].nbytes for i in range(3)))
        del first
    for index, batch in enumerate(batches, 1):
        parts = batch if way == "list" else [batch]
        assert all(map(saw, map(step, parts), np.array_split(dataset[index], len(parts))))
    assert index == 5
    pipeline.close()


def test_a_sticky_fault_reaches_every_waiter_of_every_pipeline():
    script = """
        import sys, threading
        sys.path[:0] = ["tests/standin"]
        import numpy as np, torch, forebay as fb, standin

        x, never = np.zeros(100, np.uint8), threading.Event()

        def once():
            yield x
            never.wait()

        starved, split = fb.prefetch(once, "cuda"), fb.prefetch(once, [0, 1])
        empty, full = (fb.Queue(1, "cuda", batch_size=1) for _ in range(2))
        for queue in (empty, full):
            queue.put(x), queue.get()
        full.put(x), next(starved), next(split)
        told = []

        def wait(call, *arguments):
            try:
                call(*arguments)
            except RuntimeError as error:
                told.append("700" in str(error) or "ILLEGAL_ADDRESS" in str(error))

        calls = (next, starved), (next, split), (empty.get,), (empty.get,), (full.put, x)
        waiters = [threading.Thread(target=wait, args=call) for call in calls]
        for waiter in waiters:
            waiter.start()
        standin.fail("cuMemcpyHtoDAsync", 700)
        wait(next, fb.prefetch([x], "cuda", depth=0))
        for waiter in waiters:
            waiter.join()
        never.set()
        print(told.count(True))
    """
    assert run_script(script) == "6"


def test_a_full_gpu_names_each_frameworks_remedy():
    standin.set_device_memory(1 << 20)
    with pytest.raises(MemoryError, match=r"empty_cache.*XLA_PYTHON.*TF_FORCE.*CUPY_GPU"):
        next(fb.prefetch([noise(0, 97 << 20)], "cuda"))


@pytest.fixture
def rocm(monkeypatch):
    """torch's ROCm build calls its GPUs "cuda" too, but NVIDIA's driver cannot reach them."""
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    yield
    assert standin.count("cuMemcpyHtoDAsync") == standin.count("cuMemHostRegister") == 0


@pytest.mark.usefixtures("rocm")
@pytest.mark.parametrize("device", ["auto", "cuda:1", [0, 1]], ids=str)
@pytest.mark.parametrize("way", ["prefetch", "queue", "loader", "drop-in"])
def test_other_accelerators_get_torchs_own_transfer(way, device):
    rows = torch.from_numpy(noise(0, (12, 80_000)))

    def queued():
        with fb.Queue(None, device) as queue:
            queue.put_many(rows)
            yield from (queue.get_many(2) for _ in range(6))

    batches = {
        "prefetch": lambda: fb.prefetch(rows.split(2), device),
        "queue": queued,
        "loader": lambda: fb.Loader(list(rows), 2, workers=1, device=device),
        "drop-in": lambda: forebay.torch.DataLoader(list(rows), 2, device=device),
    }[way]()
    standin.schedule_random(0)
    gpus, tickets = {"auto": [0], "cuda:1": [1]}.get(str(device), [0, 1]), []
    for batch in batches:
        parts = batch if len(gpus) > 1 else [batch]
        assert [part.device.index for part in parts] == gpus
        tickets += map(step, parts)
    expected = rows.numpy().reshape(len(tickets), -1)
    assert all(itertools.starmap(saw, zip(tickets, expected, strict=True)))


@pytest.mark.usefixtures("rocm")
@pytest.mark.parametrize("borrow", [False, True])
def test_on_other_accelerators_a_gpu_leaf_is_ready_on_any_stream(borrow):
    def source():
        with torch.cuda.stream(torch.cuda.Stream()):
            for value in range(4):
                tensor = torch.empty(1000, dtype=torch.uint8, device="cuda")
                standin.fill(current_stream(), tensor.data_ptr(), 1000, value)
                yield tensor

    tickets = list(map(step, fb.prefetch(source, "cuda", borrow=borrow)))
    assert [saw(each, np.full(1000, n, np.uint8)) for n, each in enumerate(tickets)] == [True] * 4


def test_an_accelerator_that_torch_lacks_is_an_error():
    with pytest.raises(RuntimeError, match="this build of torch cannot use xpu"):
        fb.prefetch([], "xpu")
