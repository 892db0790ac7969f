"""These tests run the CUDA build of torch over the stand-in driver, which must be preloaded."""

import gc

import pytest
import torch

import forebay as fb
import standin


@pytest.fixture(autouse=True)
def no_race():
    assert torch.cuda.device_count() == 2, "run these with `make test-standin`"
    limit = fb.memory_stats()["pinned_limit"]
    standin.reset()
    yield
    gc.collect(1)
    standin.hold_uploads(False)
    standin.drain()
    found = standin.violations()
    standin.reset()
    fb.set_pinned_limit(limit)
    assert found == []
