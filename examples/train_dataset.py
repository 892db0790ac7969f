"""Trains on a Python dataset whose samples are augmented at random, in worker processes."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from torch import nn

import forebay as fb

EPOCHS, HELD_OUT = 20, 300


class AugmentedDigits:
    """Any object with `__len__` and `__getitem__` is a dataset."""

    def __init__(self, images: NDArray[np.float32], labels: NDArray[np.int64]) -> None:
        self.padded = np.pad(images, ((0, 0), (1, 1), (1, 1)))
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        # Use the global generators. Workers seed them for each batch, so a run repeats exactly,
        # however many workers there are.
        top, left = np.random.randint(3, size=2)
        shifted = self.padded[index, top : top + 8, left : left + 8]
        return {"image": shifted * np.random.uniform(0.8, 1.2), "label": self.labels[index]}


def main() -> None:
    digits = load_digits()
    images, labels = (digits.images / 16).astype(np.float32), digits.target
    dataset = AugmentedDigits(images[HELD_OUT:], labels[HELD_OUT:])
    held_out = fb.Arrays(images[:HELD_OUT], labels[:HELD_OUT])

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    with fb.Loader(dataset, 64, shuffle=True, workers=2, framework="torch") as loader:
        model.to(loader.device)  # the GPU, if there is one
        optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
        for _ in range(EPOCHS):
            for batch in loader:
                loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
                optimizer.zero_grad()
                torch.autograd.backward(loss)
                optimizer.step()
        print(f"{loader.stats()['batches']} steps on {loader.device}")

    with fb.Loader(held_out, 128, framework="torch") as loader, torch.no_grad():
        correct = sum(int((model(x).argmax(1) == y).sum()) for x, y in loader)
    print(f"held-out accuracy: {correct / HELD_OUT:.3f}")


if __name__ == "__main__":
    main()
