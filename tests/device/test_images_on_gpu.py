"""Images are decoded straight into pinned blocks, and reach real CUDA tensors with no race."""

import numpy as np
import pytest
import torch
from steps import saw, step

import forebay as fb
import standin
from loading import copied_bytes
from pictures import loader_of, mixed_files

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped sample")
OPTIONS = {"framework": "torch", "on_error": "skip", "persistent": False}


@pytest.fixture
def images(tmp_path):
    """Skipping makes the second batch shorter."""
    paths = mixed_files(tmp_path, 16)
    for path in paths[5:7]:
        path.write_bytes(b"")
    return fb.Images(paths, 128, crop="random_resized")


def on_host(images):
    with loader_of(images, on_error="skip") as loader:
        return list(loader)


@pytest.mark.parametrize("way", [{"workers": 3}, {"workers": 0}, {"depth": 0}], ids=str)
def test_images_arrive_right_under_random_schedules(images, way):
    expected = [leaf for batch in on_host(images) for leaf in batch]
    with loader_of(images, device="cuda", **OPTIONS, **way) as loader:
        for seed in range(10):
            standin.schedule_random(seed)
            loader.set_epoch(0)
            seen = [(step(x), x.dtype, x.shape) for batch in loader for x in batch]
            assert seen[2][1:] == (torch.uint8, (2, 3, 128, 128))
            assert all(saw(ours[0], leaf) for ours, leaf in zip(seen, expected, strict=True))
        moved_up = expected[2].nbytes  # to close the gaps
        assert copied_bytes(loader) == 10 * (sum(leaf.nbytes for leaf in expected) + moved_up)
        assert loader.stats()["pageable_bytes"] == standin.count("pageable_copies") == 0


@pytest.mark.gpus(2)
def test_a_list_of_gpus_splits_the_images_and_the_labels_may_stay_on_the_host(images):
    expected = on_host(images)
    standin.schedule_random(0)
    with loader_of(images, device=["cuda:0", "cuda:1"], keep_on_host=["1"], **OPTIONS) as loader:
        for halves, (pixels, labels) in zip(loader, expected, strict=True):
            assert [x.device.index for x, _ in halves] == [0, 1]
            assert all(map(saw, [step(x) for x, _ in halves], np.split(pixels, 2)))
            assert torch.cat([y for _, y in halves]).tolist() == labels.tolist()
