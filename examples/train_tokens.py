"""Trains a tiny language model on shuffled windows of a token file that is never loaded whole."""

import argparse
import inspect
import tempfile
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

import forebay as fb

VOCABULARY, CONTEXT, WIDTH = 256, 16, 16


def write_tokens(path: Path) -> None:
    """Stands in for a tokeniser: each byte of a standard module's source is a token."""
    text = inspect.getsource(argparse).encode()
    np.frombuffer(text, np.uint8).astype(np.uint16).tofile(path)


def train(path: Path) -> list[float]:
    """One epoch of predicting each token from those before it. Returns the losses."""
    tokens = np.memmap(path, np.uint16, "r")
    windows = sliding_window_view(tokens, CONTEXT + 1)  # a view, with a row for every position

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        nn.Flatten(),
        nn.Linear(CONTEXT * WIDTH, 128),
        nn.ReLU(),
        nn.Linear(128, VOCABULARY),
    )
    losses = []
    # An array is gathered on native threads, with no Python for each window.
    with fb.Loader(windows, 256, shuffle=True, drop_last=True, framework="torch") as loader:
        model.to(loader.device)
        optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
        for batch in loader:
            ids = batch.long()  # widened on the device, so only two bytes a token travel
            loss = nn.functional.cross_entropy(model(ids[:, :-1]), ids[:, -1])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            losses.append(loss.detach())
        print(f"{len(losses)} steps over {len(windows)} windows on {loader.device}")
    return [float(loss) for loss in losses]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokens.bin")
        write_tokens(path)
        losses = train(path)
    print(f"loss: {losses[0]:.3f} at first, {np.mean(losses[-20:]):.3f} at last")


if __name__ == "__main__":
    main()
