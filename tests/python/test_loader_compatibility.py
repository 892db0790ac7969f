"""What a checkpoint depends on never changes. Add to the fixtures; never regenerate them."""

import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from loading import MAIN_WAYS, Made, flat, listed, load


def fixture(name):
    return json.loads((Path(__file__).parent / "fixtures" / name).read_text())


def restored(dataset, size, way, seed, epoch, offset, **options):
    loader = load(dataset, size, way, shuffle=True, seed=seed, **options)
    loader.load_state_dict(loader.state_dict() | {"epoch": epoch, "offset": offset})
    return loader


def stretch_of_the_order(length, seed, epoch, offset):
    """Its first few indices, and a digest of up to 10,000."""
    indices = next(iter(restored(Made(length), 10_000, "inline", seed, epoch, offset)))
    return indices[:6].tolist(), hashlib.sha256(indices.astype("<i8")).hexdigest()[:16]


def seeds_in_use(_samples):
    """Python's generator does not keep its seed, so its first draw stands for it."""
    return [random.getrandbits(32), int(np.random.get_state()[1][0]), torch.initial_seed()]


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("way", [*MAIN_WAYS, "native"])
def test_a_state_of_each_version_is_followed_by_the_same_batches(way, version):
    saved = fixture(f"state_v{version}.json")
    state, options = saved["state"], {"shuffle": True} | saved["loader"]
    dataset, way = (np.arange(50), "thread") if way == "native" else (Made(50), way)
    with load(dataset, way=way, seed=state["seed"], **options) as loader:
        loader.load_state_dict(state)
        assert (listed(loader), flat(loader)) == (saved["rest"], saved["next_epoch"])


def test_the_order_is_the_same_in_every_release():
    for case in fixture("orders.json"):
        expected = case.pop("first"), case.pop("sha256")
        assert stretch_of_the_order(**case) == expected, case


def test_each_batch_has_the_same_seeds_in_every_release():
    for case in fixture("seeds.json"):
        expected = case.pop("python_numpy_torch")
        loader = restored(Made(2**40), 2, "process", **case, workers=1, collate=seeds_in_use)
        assert next(iter(loader)) == expected, case
