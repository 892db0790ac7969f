"""token arrays of many lengths, padded into batches"""

from collections.abc import Sequence

import numpy as np

from .. import dataset_peers, datasets
from ..datasets import STATEFUL
from ..model import FOREBAY, Array, Batch, Case, Contender, Inputs, PeerLoader, Tensor, cpus, faster


def make_inputs() -> Inputs:
    """Each document starts with its own number, and has no zero."""
    random = np.random.default_rng(0)
    documents = [random.integers(1, 50_000, size) for size in random.integers(16, 512, 20_000)]
    for number, document in enumerate(documents):
        document[0] = number + 1
    return documents


def is_genuine(inputs: Inputs, batch: Batch) -> bool:
    return all(np.array_equal(np.trim_zeros(row), inputs[row[0] - 1]) for row in batch[0])


def pad_sequence(documents: list[Array]) -> Tensor:
    import torch

    tensors = list(map(torch.from_numpy, documents))
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)


def pad(documents: Sequence[Array]) -> tuple[Array]:
    batch = np.zeros((len(documents), max(map(len, documents))), np.int64)
    for row, document in enumerate(documents):
        batch[row, : len(document)] = document
    return (batch,)


def tf_data(inputs: Inputs, count: int) -> PeerLoader:
    """It gathers from a ragged tensor, so runs no Python."""
    import tensorflow as tf

    documents = tf.RaggedTensor.from_row_lengths(np.concatenate(inputs), list(map(len, inputs)))
    orders = tf.data.Dataset.counter().map(lambda _: tf.random.shuffle(tf.range(len(inputs))))
    ids = orders.map(lambda order: tf.reshape(order[: len(inputs) // 64 * 64], (-1, 64))).unbatch()
    padded = ids.map(lambda each: tf.gather(documents, each).to_tensor(), cpus())
    return padded.take(count).prefetch(8)


JOB = dataset_peers.Job(list, 64, pad)

CASES = [
    Case(
        "64 of 16 to 512 int64",
        make_inputs,
        [
            *(
                datasets.forebay(list, 64, f"{FOREBAY}, {n} workers", workers=n, pad=0)
                for n in (2, 0)
            ),
            datasets.data_loader(list, 64, 2, collate_fn=pad_sequence).over(0.1),
            datasets.data_loader(list, 64, 0, collate_fn=pad_sequence).over(0.4),
            datasets.data_loader(list, 64, 0, name=STATEFUL, collate_fn=pad_sequence).over(0.4),
            dataset_peers.torchdata(JOB, 1),
            Contender("tf.data", tf_data, ("tensorflow",), share=0.5),
            dataset_peers.spdl_arenas(JOB, 2),
            dataset_peers.spdl_threads(JOB, 1).over(0.3),
            dataset_peers.grain(JOB).over(0.2),
            dataset_peers.grain(JOB, 2).over(0.2),
            dataset_peers.dali(JOB).over(0.3),
        ],
        batches=800,
        warm_up=100,
        runs=3,
        targets=[faster(4, datasets.DATA_LOADER)],
        is_genuine=is_genuine,
    )
]
