"""Trains a small torch model on scikit-learn's digits, with and without Forebay."""

from collections.abc import Iterable
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import forebay as fb

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_loader() -> DataLoader[Any]:
    images, labels = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    # Its own generator, so that shuffling does not race with the model for the global one.
    return DataLoader(dataset, 64, shuffle=True, generator=torch.Generator().manual_seed(0))


def train(batches: Iterable[Any], epochs: int = 5) -> list[float]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(epochs):
        for images, labels in batches:
            # With Forebay both are on the device already, and to() does nothing.
            loss = nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            losses.append(loss.detach())
    return [float(loss) for loss in losses]


if __name__ == "__main__":
    plain = train(make_loader())
    with fb.prefetch(make_loader(), DEVICE) as batches:
        prefetched = train(batches)
    print(f"{len(prefetched)} steps on {batches.device}")
    print(f"loss: {prefetched[0]:.3f} at first, {prefetched[-1]:.3f} at last")
    print("same losses as without Forebay:", prefetched == plain)
