"""readback on the CPU: what it takes, and what it gives."""

import collections
import dataclasses
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import forebay as fb
from support import BIG, random_tensor, raw_bytes, torch_dtypes

Pair = collections.namedtuple("Pair", "loss name")


@dataclasses.dataclass
class Metrics:
    counts: object
    step: int


def test_a_nest_comes_back_as_it_was_at_the_call():
    loss, counts = torch.tensor(1.5), np.arange(3)
    nest = {"pair": Pair(loss, "train"), "all": [Metrics(counts, 7), None, np.float32(2)]}
    future = fb.readback(nest)
    loss.zero_(), counts.fill(0), nest["all"].clear()

    result = future.result()
    assert result["pair"] == Pair(torch.tensor(1.5), "train")
    metrics, *others = result["all"]
    assert (metrics.counts.tolist(), metrics.step, others) == ([0, 1, 2], 7, [None, 2])
    assert future.result() is result
    assert fb.readback(3.5).result() == 3.5


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("size", [0, 6, 4 * BIG])
def test_every_torch_dtype_keeps_its_bytes(size):
    for dtype in torch_dtypes():
        tensor = random_tensor(dtype, max(size, 1))[:size]
        result = fb.readback(tensor).result()
        assert (result.dtype, result.shape) == (dtype, tensor.shape)
        if size:
            assert raw_bytes(result) == raw_bytes(tensor)
            assert result.data_ptr() != tensor.data_ptr()


@pytest.mark.parametrize("size", [6, 2 * BIG])
@pytest.mark.parametrize(
    "dtype", ["?", ">i4", "f8", "c8", "U3", "M8[s]", object, ml_dtypes.bfloat16]
)
def test_numpy_arrays_of_any_dtype_and_strides_are_private_copies(dtype, size):
    array = (np.arange(size) % 100).astype(dtype).reshape(2, -1).T[::-1]
    array.flags.writeable = False
    result = fb.readback(array).result()
    assert result.dtype == array.dtype
    assert np.array_equal(result, array)
    assert result.flags.writeable
    assert not np.shares_memory(result, array)


@pytest.mark.parametrize("side", [2, 128])
def test_views_and_parameters_arrive_as_plain_values(side):
    z = torch.randn(2, 3, side, side, dtype=torch.complex64)
    weight = torch.nn.Parameter(z.real.clone())
    channels_last = z.contiguous(memory_format=torch.channels_last)
    nest = [z.conj(), z.conj().imag, weight, weight * 2, z[:1].expand_as(z), channels_last]
    results = fb.readback(nest).result()
    for result, tensor in zip(results, nest, strict=True):
        assert torch.equal(result, tensor)
        assert not any([result.requires_grad, result.is_conj(), result.is_neg()])
    assert results[-1].is_contiguous(memory_format=torch.channels_last)


def test_a_mask_is_kept():
    assert fb.readback(np.ma.array([1, 2], mask=[0, 1])).result().tolist() == [1, None]


def test_any_array_with_dlpack_arrives_as_numpy():
    array = np.arange(4)

    class Foreign:
        def __dlpack__(self, **options):
            return array.__dlpack__(**options)

        def __dlpack_device__(self):
            return array.__dlpack_device__()

    future = fb.readback(Foreign())
    array.fill(0)
    assert future.result().tolist() == [0, 1, 2, 3]


def test_conversions_give_the_value():
    for scalar in (torch.tensor(2.5), np.array(2.5)):
        future = fb.readback(scalar)
        assert (float(future), int(future), bool(future), f"{future:.2f}") == (2.5, 2, True, "2.50")
        assert np.asarray(future, np.float64) == 2.5
        assert not np.shares_memory(np.array(future), np.asarray(future))
    assert not fb.readback(np.zeros(()))


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse.*to_dense"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse.*to_dense"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "unbind"),
        (lambda: torch.empty(2, device="meta"), "no values"),
    ],
)
def test_a_tensor_with_no_dense_values_is_refused_by_name(make, remedy):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some layouts are experimental
        tensor = make()
    with pytest.raises(TypeError, match=f'readback: leaf "grads.1" .*{remedy}'):
        fb.readback({"grads": [torch.ones(1), tensor]})
    assert float(fb.readback(torch.ones(()))) == 1


def test_a_snapshot_too_big_for_the_host_names_the_remedy():
    with pytest.raises(MemoryError, match=r'leaf "0" has no room.*in parts'):
        fb.readback([np.broadcast_to(np.float32(0), (1 << 40,))])


def test_a_cyclic_nest_is_refused():
    nest = []
    nest.append(nest)
    with pytest.raises(ValueError, match=r"readback: .*cyclic"):
        fb.readback(nest)


def test_kept_scalars_hold_no_blocks_and_large_results_reuse_theirs():
    large = np.ones(4 * BIG)
    fb.readback(large)
    before = fb.memory_stats()["host_allocations"]
    kept = [fb.readback(np.array(i)).result() for i in range(100)]
    for _ in range(10):
        fb.readback(large)
    assert fb.memory_stats()["host_allocations"] == before
    assert kept == list(range(100))
