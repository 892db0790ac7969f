"""`Arrays` reads no lazy source whole, and takes no attribute that it would ignore."""

import array
import collections
import pickle

import datasets
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import forebay as fb
from loading import Counted, load


class Augmenting(list):
    def __getitem__(self, index):
        raise AssertionError("it was read")


def test_a_lazy_source_is_refused_unread(tmp_path):
    counted = Counted(3)
    column = datasets.Dataset.from_dict({"x": [1, 2, 3]})["x"]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for source in (counted, column, file.create_dataset("x", (3,), "i4"), Augmenting([1])):
            with pytest.raises(TypeError, match=r'"x" is a .* read whole.*np.asarray'):
                fb.Arrays(x=source)
    assert counted.asked == 0


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        collections.deque,
        collections.UserList,
        lambda numbers: numbers,
        lambda numbers: array.array("i", numbers),
        pd.Series,
        pd.Index,
        pd.DataFrame,
        pd.array,
        pa.array,
        lambda numbers: pa.chunked_array([numbers]),
    ],
)
def test_what_is_in_memory_is_taken(make):
    ((batch,),) = load(fb.Arrays(make(range(3))), 3, "inline")
    assert batch.ravel().tolist() == [0, 1, 2]


class Transformed(fb.Arrays):
    def __getitem__(self, index):
        return self.transform(*super().__getitem__(index))


def test_only_a_subclass_takes_attributes():
    with pytest.raises(AttributeError, match=r"\.transform would have no effect.*subclass"):
        fb.Arrays(np.arange(3)).transform = np.negative
    dataset = Transformed(np.arange(3))
    dataset.transform = np.negative
    (batch,) = load(pickle.loads(pickle.dumps(dataset)), 3, "inline")
    assert batch.tolist() == [0, -1, -2]
