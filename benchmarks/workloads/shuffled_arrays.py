"""shuffled batches of arrays that are in memory"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

import forebay as fb

from .. import dataset_peers, datasets
from ..datasets import DATA_LOADER, STATEFUL
from ..model import DROP_IN, Array, Batch, Case, Contender, Inputs, PeerLoader, faster

BY_HAND = "index_select by hand"


def make_inputs(shape: tuple[int, ...], dtype: type) -> Inputs:
    rows: Any = np.random.default_rng(0).integers(0, 256, shape, np.uint8).astype(dtype)
    return [rows, np.arange(len(rows))]


def tensor_dataset(inputs: Inputs) -> object:
    import torch

    return torch.utils.data.TensorDataset(*map(torch.from_numpy, inputs))


class Columns:
    """For the peers that let a function gather a whole batch."""

    def __init__(self, inputs: Inputs) -> None:
        self.columns = inputs

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, ids: Array) -> list[Array]:
        return [column.take(ids, 0) for column in self.columns]


def by_hand(batch_size: int, inputs: Inputs, count: int) -> Iterator[Batch]:
    import torch

    def batches() -> Iterator[Batch]:
        rows, labels = map(torch.from_numpy, inputs)
        while True:
            order = torch.randperm(len(rows))
            for start in range(0, len(rows) - batch_size + 1, batch_size):
                ids = order[start : start + batch_size]
                yield rows.index_select(0, ids), labels.index_select(0, ids)

    return islice(batches(), count)


def tf_data(batch_size: int, inputs: Inputs, count: int) -> PeerLoader:
    """Gathering each batch of indices is several times faster than slicing and batching."""
    import tensorflow as tf

    rows, labels = map(tf.constant, inputs)
    orders = tf.data.Dataset.counter().map(lambda _: tf.random.shuffle(tf.range(len(rows))))
    whole = len(rows) // batch_size * batch_size
    ids = orders.map(lambda order: tf.reshape(order[:whole], (-1, batch_size))).unbatch()
    gathered = ids.map(lambda each: (tf.gather(rows, each), tf.gather(labels, each)))
    return gathered.take(count).prefetch(2)


def case(shape: tuple[int, ...], dtype: type, batch_size: int, gains: tuple[float, float]) -> Case:
    job = dataset_peers.Job(Columns, batch_size, collate=None)
    return Case(
        f"{batch_size} rows of {np.dtype(dtype)} {list(shape)}, with labels",
        partial(make_inputs, shape, dtype),
        [
            Contender(BY_HAND, partial(by_hand, batch_size), ("torch",)),
            datasets.forebay(lambda inputs: fb.Arrays(*inputs), batch_size),
            datasets.data_loader(tensor_dataset, batch_size, 0, name=DROP_IN),
            datasets.data_loader(tensor_dataset, batch_size, 2, name=DROP_IN),
            datasets.data_loader(tensor_dataset, batch_size, 0).over(0.05),
            datasets.data_loader(tensor_dataset, batch_size, 2).over(0.05),
            datasets.data_loader(tensor_dataset, batch_size, 0, name=STATEFUL).over(0.05),
            Contender("tf.data", partial(tf_data, batch_size), ("tensorflow",)),
            dataset_peers.torchdata(job, 2),
            dataset_peers.spdl_threads(job, 2).over(0.5),
            dataset_peers.grain(job),
            dataset_peers.dali(job).over(0.25),
        ],
        batches=2000,  # an epoch or more, so that the fast contenders pay for their shuffles
        warm_up=50,
        targets=[faster(gains[0], BY_HAND), faster(gains[1], DATA_LOADER, DROP_IN)],
        is_genuine=datasets.matches_labels,
    )


CASES = [
    case((50_000, 3, 32, 32), np.uint8, 256, (1.2, 12)),
    case((2_000_000, 64), np.float32, 1024, (1.5, 25)),
]
