"""A collate function gets each sample as it was made, and fresh ones are not copied for that."""

import numpy as np
import pytest
import torch

from loading import MAIN_WAYS, Made, load
from refills import Refilling, counting, numbers_in


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_a_dataset_may_refill_any_buffer(way):
    (batch,) = load(Refilling(4), 4, way, workers=int(way != "inline"), collate=numbers_in)
    assert batch == counting(4)


@pytest.mark.parametrize(
    "hand_out",
    [
        lambda held: held["array"],
        lambda held: held["array"][:1],
        lambda held: held["array"][:1].reshape(1, 1)[0],
        lambda held: np.frombuffer(held["array"].data),
        lambda held: torch.from_numpy(held["array"]),
        lambda held: held["tensor"],
        lambda held: held["tensor"][:1],
        lambda held: held["tensor"].detach(),
        lambda held: held["tensor"].numpy(),
        lambda held: held["list"],
    ],
)
@pytest.mark.parametrize("nest", ["bare", "fresh", "reused"])
def test_a_view_of_a_buffer_is_copied_too(hand_out, nest):
    held, reused = {"array": np.zeros(2), "tensor": torch.zeros(2), "list": [0]}, [None]

    def make(index):
        for buffer in held.values():
            buffer[0] = index
        if nest == "reused":
            reused[0] = hand_out(held)
            return reused
        return hand_out(held) if nest == "bare" else (hand_out(held),)

    def firsts(samples):
        return [int((each if nest == "bare" else each[0])[0]) for each in samples]

    assert list(load(Made(3, make), 3, "inline", collate=firsts)) == [[0, 1, 2]]


def test_fresh_samples_are_not_copied():
    def addresses(sample):
        return sample[0].ctypes.data, sample[1]["view"].ctypes.data, sample[1]["tensor"].data_ptr()

    made = []

    def make(_):
        sample = np.zeros(9), {"view": np.zeros((3, 3)).T, "tensor": torch.zeros(9)}
        made.append(addresses(sample))
        return sample

    (batch,) = load(Made(3, make), 3, "inline", collate=lambda samples: [*map(addresses, samples)])
    assert batch == made
