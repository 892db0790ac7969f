"""Tables, ids and datasets for the table's tests. Spawned workers import this: no torch."""

import numpy as np
from hypothesis import strategies as st

ID_TYPES = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64", ">i4"]
LAYOUTS = {
    "dense": lambda array: array,
    "backwards": lambda array: array[::-1],
    "every other": lambda array: array[::2],
    "some columns": lambda array: array[..., :-1] if array.ndim > 1 else array,
    "fortran": np.asfortranarray,
    "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
}

FEATURES = np.arange(60 * 5, dtype=np.float32).reshape(60, 5)


@st.composite
def tables_and_ids(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    dtype = np.dtype(draw(st.sampled_from(["uint8", "float16", "float32", "int64", "complex64"])))
    row_shape = draw(st.lists(st.integers(1, 35), max_size=2))
    array = random.integers(0, 200, (draw(st.integers(1, 120)), *row_shape)).astype(dtype)
    array = LAYOUTS[draw(st.sampled_from(sorted(LAYOUTS)))](array)
    ids = random.integers(0, len(array), draw(st.lists(st.integers(0, 7), max_size=2)))
    return array, np.asarray(ids).astype(draw(st.sampled_from(ID_TYPES)))


def neighbours(index):
    return np.array([index, 59 - index, 7])


class Nodes:
    """Twelve samples. Each has rows of the table, deferred unless `now`."""

    def __init__(self, table, now=False):
        self.table, self.now = table, now

    def __len__(self):
        return 12

    def __getitem__(self, index):
        ids = neighbours(index)
        return {"x": self.table[ids] if self.now else self.table.rows(ids), "id": index}


def rows_of_nodes(indices):
    return FEATURES[np.stack([neighbours(int(index)) for index in indices])]
