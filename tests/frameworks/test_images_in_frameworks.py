"""Images reaches JAX and TensorFlow, whose transfers are started a batch ahead."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import forebay as fb
from pictures import epoch_of, joined, loader_of, mixed_files


@pytest.mark.filterwarnings("ignore:.*skipped sample")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("framework", "kind"), [("jax", jax.Array), ("tensorflow", tf.Tensor)])
def test_images_arrive_also_around_a_bad_file(tmp_path, framework, kind, workers):
    paths = mixed_files(tmp_path, 16)
    paths[5].unlink()
    images = fb.Images(paths, 128, crop="random_resized")
    expected = epoch_of(images, on_error="skip")
    with loader_of(images, framework=framework, workers=workers, on_error="skip") as loader:
        batches = list(loader)
        assert loader.stats()["skipped"] == 1
    assert all(isinstance(leaf, kind) for batch in batches for leaf in batch)
    assert all(map(np.array_equal, joined(batches), expected))

    with loader_of(images, framework=framework, workers=workers) as loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises(FileNotFoundError, match=r"5\.jpg"):
            next(batches)
        assert np.array_equal(joined(batches)[0], expected[0][7:])
