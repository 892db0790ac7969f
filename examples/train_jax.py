"""Trains a classifier of scikit-learn's digits in JAX, with each batch spread over all devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

import forebay as fb


@jax.jit
def step(weights: Any, images: Any, labels: Any) -> tuple[Any, Any]:
    def loss_of(weights: Any) -> Any:
        scores = jax.nn.log_softmax(images / 16 @ weights)
        return -jnp.take_along_axis(scores, labels[:, None], 1).mean()

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    return weights - 0.5 * gradient, loss


if __name__ == "__main__":
    by_rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    digits = fb.Arrays(*load_digits(return_X_y=True))
    size = 16 * jax.local_device_count()
    loader = fb.Loader(digits, size, shuffle=True, drop_last=True, shard="auto", device=by_rows)
    weights, losses = jnp.zeros((64, 10)), []
    for _ in range(5):
        for images, labels in loader:
            weights, loss = step(weights, images, labels)
            losses.append(loss)
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
