"""A source, or a dataset read by threads, sees the thread-local settings of the loop."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import forebay as fb
from forebay._frameworks.thread_settings import thread_state


class OnesAreTwos(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is torch.ones else result


class OnesAreThrees(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 3 if function is torch.ops.aten.ones.default else result


def mesh():
    return jax.make_mesh((4,), ("data",))


def guard_refuses():
    try:
        jax.numpy.sin(np.ones(2, np.float32))
    except jax.errors.JaxRuntimeError:
        return True
    return False


SETTINGS = {
    "x64": (lambda: jax.enable_x64(True), lambda: jax.numpy.asarray(np.ones(1)).dtype),
    "jax device": (lambda: jax.default_device(jax.devices()[2]), lambda: jax.numpy.ones(1).device),
    "set_mesh": (lambda: jax.set_mesh(mesh()), lambda: jax.numpy.ones(4).sharding),
    "with mesh": (mesh, lambda: jax._src.mesh.thread_resources.env.physical_mesh),
    "precision": (
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.make_jaxpr(jax.numpy.dot)(np.ones(2), np.ones(2)),
    ),
    "promotion": (
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.config.jax_numpy_dtype_promotion,
    ),
    "prng": (lambda: jax.default_prng_impl("rbg"), lambda: jax.random.key(0).dtype),
    "transfer guard": (lambda: jax.transfer_guard("disallow"), guard_refuses),
    "torch device": (lambda: torch.device("meta"), lambda: torch.ones(1).device),
    "function mode": (OnesAreTwos, lambda: torch.ones(1)),
    "dispatch mode": (OnesAreThrees, lambda: torch.ones(1)),
    "tf device": (lambda: tf.device("CPU:1"), lambda: tf.add(1.0, 1.0).device),
    "tf strategy": (
        lambda: tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope(),
        lambda: tf.distribute.get_strategy().num_replicas_in_sync,
    ),
}


def through_prefetch(read):
    return next(fb.prefetch((read() for _ in range(1)), "cpu", depth=2))


def through_a_loaders_threads(read):
    class Dataset:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return read()

    return next(iter(fb.Loader(Dataset(), 1, workers=1, mode="thread", device="cpu")))[0]


@pytest.mark.filterwarnings("ignore:`with mesh")
@pytest.mark.parametrize("pipeline", [through_prefetch, through_a_loaders_threads])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_reaches_the_source(name, pipeline):
    setting, observe = SETTINGS[name]

    def read():
        assert threading.current_thread() is not threading.main_thread()
        return str(observe())

    without = str(observe())
    with setting():
        assert pipeline(read) == str(observe()) != without
    assert pipeline(read) == str(observe()) == without


def test_arrays_made_under_a_mesh_and_x64_arrive_as_they_were_made():
    def source():
        yield jax.numpy.arange(8, out_sharding=jax.P("data")) + 2**40, jax.numpy.ones(4)

    with jax.set_mesh(mesh()), jax.enable_x64(True):
        for got, made in zip(next(fb.prefetch(source)), next(source()), strict=True):
            assert (got.sharding, got.dtype) == (made.sharding, made.dtype)
            assert np.array_equal(got, made)


def test_torchs_own_counter_counts_the_loop_alone():
    def source():
        yield torch.ones(8, 8) @ torch.ones(8, 8)

    with FlopCounterMode(display=False) as counter:
        list(fb.prefetch(source, "cpu", depth=2))
    assert counter.get_total_flops() == 0


def test_numpys_error_handling_is_carried_without_context_variables():
    def read(settings):
        with settings:
            return np.geterr()["divide"]

    with np.errstate(divide="raise"), ThreadPoolExecutor(1) as thread:
        assert thread.submit(read, contextlib.nullcontext()).result() == "warn"
        assert thread.submit(read, thread_state()()).result() == "raise"
