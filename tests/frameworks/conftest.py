"""These run in a process of their own, since the other suites expect torch alone."""

import torch.utils.flop_counter  # noqa: F401  (it loads triton, which aborts after TensorFlow 2.20)

# isort: split
import jax
import tensorflow as tf

jax.config.update("jax_num_cpu_devices", 4)
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
