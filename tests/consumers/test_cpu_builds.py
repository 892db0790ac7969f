"""The CPU builds of JAX and TensorFlow, beside a torch that has a GPU."""

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import forebay as fb


@pytest.mark.parametrize("make", [jnp.array, tf.constant], ids=["jax", "tensorflow"])
def test_their_leaves_stay_on_the_host_with_a_warning_while_tensors_move(make):
    theirs = make([1.0, 2.0])
    with pytest.warns(UserWarning, match="cannot use cuda, so its arrays stay on the host"):
        ((tensor, got),) = fb.prefetch([(torch.ones(2), theirs)], "cuda")
    assert (tensor.is_cuda, type(got), np.asarray(got).tolist()) == (True, type(theirs), [1, 2])
    (moved,) = fb.prefetch([theirs], "cuda", framework="torch")
    assert moved.cpu().tolist() == [1, 2]
