"""Leaves that are on a GPU already arrive right, whatever streams the two sides use."""

import numpy as np
import pytest
import torch
from steps import current_stream, saw, step

import forebay as fb
import standin

SIZE = 4096


def refilled(device, count):
    """One buffer, rewritten on a stream of the source's own, ahead of work that is slow to run."""
    with torch.cuda.stream(torch.cuda.Stream(device)):
        buffer = torch.empty(SIZE, dtype=torch.uint8, device=device)
        for i in range(count):
            standin.fill(current_stream(device), buffer.data_ptr(), SIZE, i)
            yield {"gpu": buffer, "host": np.array([i])}


@pytest.mark.parametrize("seed", [None, *range(5)])
@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize(
    ("origin", "target"),
    [("cuda:0", "cuda:0"), pytest.param("cuda:0", "cuda:1", marks=pytest.mark.gpus(2))],
)
def test_a_refilled_gpu_buffer_arrives_with_each_value(origin, target, depth, seed):
    if seed is not None:
        standin.schedule_random(seed)
    tickets = []
    for batch in fb.prefetch(refilled(origin, 12), target, depth=depth):
        assert {str(leaf.device) for leaf in batch.values()} == {target}
        tickets.append(step(batch["gpu"]))
    assert all(saw(ticket, np.full(SIZE, i, np.uint8)) for i, ticket in enumerate(tickets))
    assert len(tickets) == 12


@pytest.mark.gpus(2)
def test_the_source_works_on_the_callers_device_and_stream():
    side = torch.cuda.Stream("cuda:1")
    source = ((torch.cuda.current_device(), current_stream()) for _ in range(1))
    with torch.cuda.device(1), torch.cuda.stream(side):
        assert list(fb.prefetch(source)) == [(1, side.cuda_stream)]


@pytest.mark.parametrize(
    "options",
    [{"device": "cpu"}, {"device": "cpu", "framework": "numpy"}, {"keep_on_host": ["gpu"]}],
    ids=str,
)
def test_a_gpu_leaf_comes_back_to_the_host_when_asked(options):
    batches = list(fb.prefetch(refilled("cuda:0", 4), **options))
    assert [set(np.asarray(batch["gpu"]).tolist()) for batch in batches] == [{0}, {1}, {2}, {3}]


def test_a_borrowed_gpu_leaf_is_not_copied():
    tensor = torch.arange(9).cuda()
    assert next(fb.prefetch([tensor], borrow=True)).data_ptr() == tensor.data_ptr()
    assert next(fb.prefetch([tensor])).data_ptr() != tensor.data_ptr()
