"""What a new user tries first gets an error that says what to write instead."""

import copy
import pickle

import numpy as np
import pytest
import torch

import forebay as fb

X = np.zeros((400, 2))


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 4

    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize(
    ("mistake", "kind", "remedy"),
    [
        (lambda: fb.Loader({"x": X, "y": X}, 4), TypeError, r"Arrays\(\*\*arrays\)"),
        (lambda: fb.Loader(Stream(), 4), TypeError, "Use forebay.torch.DataLoader"),
        (lambda: fb.DataLoader, AttributeError, "It is forebay.torch.DataLoader"),
        (lambda: pickle.dumps(fb.Loader(X, 4, device="cpu")), TypeError, "Save its state_dict"),
        (lambda: copy.deepcopy(fb.Queue(4, "cpu")), TypeError, "threads of one process"),
        (lambda: fb.Queue(4, "cpu").put(X, X), TypeError, "(?s)^.{,150}give one tuple"),
        (lambda: fb.set_pinned_limit(0.5), ValueError, "0.5 is less than a byte"),
    ],
)
def test_the_error_names_the_remedy(mistake, kind, remedy):
    with pytest.raises(kind, match=remedy):
        mistake()


def test_the_package_lists_only_what_is_public():
    assert [name for name in dir(fb) if not name.startswith("__")] == sorted(fb.__all__)
