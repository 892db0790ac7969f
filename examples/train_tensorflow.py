"""Feeds a tf.function from a Python generator, which `prefetch_to_device` cannot overlap."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import forebay as fb


def simulate() -> Iterator[tuple[Any, Any]]:
    random = np.random.default_rng(0)
    for _ in range(100):
        x = random.standard_normal((256, 32), np.float32)
        yield x, x.sum(1)


def train_step(weights: Any, x: Any, y: Any) -> Any:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.linalg.matvec(x, weights) - y) ** 2)
    weights.assign_sub(0.05 * tape.gradient(loss, weights))
    return loss


if __name__ == "__main__":
    weights, step = tf.Variable(tf.zeros(32)), tf.function(train_step)
    losses = [step(weights, x, y) for x, y in fb.prefetch(simulate, framework="tensorflow")]
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
