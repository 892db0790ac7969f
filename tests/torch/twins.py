"""Runs torch's DataLoader and the drop-in side by side."""

import collections
import random
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from forebay.torch import DataLoader

Stock = torch.utils.data.DataLoader
Point = collections.namedtuple("Point", "x y")


class Made(Dataset):
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    """Worker w yields `lengths[w]` samples, numbered from 100 w."""

    def __init__(self, lengths, make=int):
        self.lengths, self.make = lengths, make

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        for number in range(self.lengths[worker % len(self.lengths)]):
            yield self.make(100 * worker + number)


def noisy(index):
    return index, random.random(), np.random.rand(), torch.rand(())


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def global_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def plain(value):
    """A value that is equal for equal batches, with every type in it."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, tuple(value.shape), value.tolist(), value.requires_grad
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, Mapping):
        return type(value), [(key, plain(each)) for key, each in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), list(map(plain, value))
    return type(value), value


def outcomes(iterator, most=10_000):
    """Each batch, or the type of the error in its place."""
    seen = []
    while len(seen) < most:
        try:
            seen.append(plain(next(iterator)))
        except StopIteration:
            break
        except Exception as error:
            # Only in its workers, torch meets a stranger among tensors with this.
            seen.append(TypeError if "no attribute 'numel'" in str(error) else type(error))
    return seen


def history(kind, arguments, lengths):
    """Over several epochs, some cut short, with a loop that uses the global generator."""
    seed_all(5)
    options = arguments()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loader, seen = kind(**options), []
        for epoch, most in enumerate(lengths):
            if hasattr(loader.sampler, "set_epoch"):
                loader.sampler.set_epoch(epoch)
            iterator = iter(loader)
            seen.append(torch.rand(()).item())
            seen += outcomes(iterator, 1)
            seen.append(torch.rand(()).item())
            seen += outcomes(iterator, most)
            del iterator
    generator = options.get("generator")
    return seen, global_state(), generator and generator.get_state().tolist()


def assert_same(arguments, lengths=(10_000,) * 3):
    """`arguments` makes them afresh for each loader. Returns the history."""
    expected = history(Stock, arguments, lengths)
    assert history(DataLoader, arguments, lengths) == expected
    return expected[0]
