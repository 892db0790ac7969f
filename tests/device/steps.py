"""A stand-in training step, since torch's own kernels cannot run."""

import zlib

import numpy as np
import pytest
import torch

import standin

PLACES = ["default stream", "side stream", pytest.param("second device", marks=pytest.mark.gpus(2))]


def current_stream(device=None):
    return torch.cuda.current_stream(device).cuda_stream


def step(tensor):
    """Enqueues a read of the tensor on the current stream. Returns a ticket for `saw`."""
    return standin.step(current_stream(tensor.device), tensor.data_ptr(), tensor.nbytes)


def saw(ticket, array):
    return standin.step_result(ticket) == zlib.crc32(np.ascontiguousarray(array))


def noise(seed, size):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)
