"""Fake GPU builds of CuPy, JAX and TensorFlow, over the stand-in, in a process of their own."""

import sys

import fake_cupy

sys.modules["cupy"] = fake_cupy
