"""Sources that compute with CuPy."""

from concurrent.futures import ThreadPoolExecutor

import fake_cupy as cupy
import numpy as np
import pytest
import torch
from steps import saw, step

import forebay as fb
from forebay._frameworks import load


def test_a_sources_thread_starts_on_the_callers_stream(monkeypatch):
    # The fake's streams are torch's, which would be passed on as such.
    monkeypatch.setattr(load("torch"), "thread_settings", lambda: lambda _stack: None)

    def source():
        yield cupy.cuda.get_current_stream().ptr

    def loop():
        stream.use()
        return list(fb.prefetch(source, "cpu"))

    torch.cuda.init()
    stream = cupy.Stream(torch.cuda.Stream())
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(loop).result() == [stream.ptr]


def test_a_source_has_the_callers_allocator():
    def source():
        yield cupy.cuda.get_allocator()

    with cupy.cuda.using_allocator(bytearray):
        assert list(fb.prefetch(source, "cpu")) == [bytearray]


@pytest.mark.parametrize(("gpu", "stride"), [(1, 1), (0, -1)])
def test_torch_takes_an_array_that_is_reversed_or_on_another_gpu(gpu, stride):
    with cupy.cuda.Device(gpu):
        array = cupy.empty((100,), np.uint8)
        array.fill(7)
    array.strides = (stride,)
    (tensor,) = fb.prefetch([array], "cuda:0", framework="torch")
    assert saw(step(tensor), np.full(100, 7, np.uint8))
