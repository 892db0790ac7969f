"""A batch that is much like the one before it still gets its own treatment."""

import itertools

import numpy as np
import pytest
import torch

import forebay as fb

SHAPE = 2, 3, 2, 2
BASE = torch.arange(24.0).reshape(SHAPE)
LEAVES = [
    BASE,
    BASE + 1,
    BASE.numpy(),
    BASE.numpy().astype(">f4"),
    BASE.int(),
    BASE.reshape(2, 2, 2, 3),
    BASE.contiguous(memory_format=torch.channels_last),
    BASE.transpose(2, 3),
    BASE.clone().requires_grad_(),
    BASE * 1j,
    (BASE * 1j).conj(),
    BASE.to_sparse(),
]


def described(leaf):
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.tolist()
    return leaf.dtype, leaf.is_sparse or leaf.stride(), leaf.requires_grad, leaf.to_dense().tolist()


@pytest.mark.parametrize("framework", [None, "torch"])
def test_a_leaf_arrives_as_it_would_have_if_it_had_come_first(framework):
    def through(leaves):
        return list(map(described, fb.prefetch(leaves, "cpu", framework=framework, depth=0)))

    alone = [through([leaf])[0] for leaf in LEAVES]
    order = list(itertools.chain(*itertools.product(range(len(LEAVES)), repeat=2)))
    assert through([LEAVES[index] for index in order]) == [alone[index] for index in order]


def test_the_same_leaves_may_come_in_other_containers():
    x = np.arange(2)
    batches = [(x, x), [x, x], {"a": x, "b": x}, {"b": x, "a": x}, (x, [x]), (x, 1, x), (), {}]
    assert repr(list(fb.prefetch(batches, "cpu"))) == repr(batches)


def test_an_iterator_is_only_ever_asked_for_its_next_batch():
    class Steps:
        left = 3

        def __next__(self):
            self.left -= 1
            if self.left < 0:
                raise StopIteration
            return self.left

    class Source:
        def __iter__(self):
            return Steps()

    assert list(fb.prefetch(Source(), "cpu")) == [2, 1, 0]
