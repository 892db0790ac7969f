"""token arrays of many lengths, padded into batches"""

from typing import Any

import numpy as np

from .. import datasets
from ..model import FOREBAY, Array, Case, Inputs, faster


def make_inputs() -> Inputs:
    """Each document starts with its own number, and has no zero."""
    random = np.random.default_rng(0)
    documents = [random.integers(1, 50_000, size) for size in random.integers(16, 512, 20_000)]
    for number, document in enumerate(documents):
        document[0] = number + 1
    return documents


def is_genuine(inputs: Inputs, batch: Any) -> bool:
    return all(np.array_equal(np.trim_zeros(row), inputs[row[0] - 1]) for row in batch[0])


def pad_sequence(documents: list[Array]) -> Any:
    import torch

    tensors = list(map(torch.from_numpy, documents))
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)


CASES = [
    Case(
        "64 of 16 to 512 int64",
        make_inputs,
        [
            *(
                datasets.forebay(list, 64, f"{FOREBAY}, {n} workers", workers=n, pad=0)
                for n in (2, 0)
            ),
            *(
                datasets.data_loader(list, 64, n, share=0.4, collate_fn=pad_sequence)
                for n in (2, 0)
            ),
        ],
        batches=1500,
        warm_up=100,
        targets=[faster(4, datasets.DATA_LOADER)],
        is_genuine=is_genuine,
    )
]
