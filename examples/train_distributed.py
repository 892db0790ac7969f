"""Data-parallel training that can be killed at any moment, and resumes exactly.

    GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29500 \\
        examples/train_distributed.py checkpoint.pt

Run it again after a kill, and it ends with the weights of an unbroken run, bit for bit.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import forebay as fb

EPOCHS, BATCH, SAVE_EVERY, RINGS = 4, 32, 10, 3


class Rings:
    """Points on concentric rings, labelled by ring, and turned by a new random angle each time."""

    def __init__(self, count: int) -> None:
        random = np.random.default_rng(0)  # every rank has the whole dataset
        self.labels = random.integers(RINGS, size=count)
        self.radii = random.normal(self.labels + 0.5, 0.1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], int]:
        angle = np.random.uniform(0, 2 * np.pi)  # seeded by the worker, so a resume repeats it
        point = self.radii[index] * np.array([np.cos(angle), np.sin(angle)])
        return point.astype(np.float32), int(self.labels[index])


def save(path: Path, step: int, parts: dict[str, Any]) -> None:
    """Replaces the checkpoint atomically. All ranks have the same state, so one writes it."""
    if dist.get_rank() != 0:
        return
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def restore(path: Path, parts: dict[str, Any]) -> int:
    """Loads the checkpoint if there is one, and returns the number of steps done."""
    if not path.exists():
        return 0
    checkpoint = torch.load(path)
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    report(f"resuming after step {checkpoint['step']}")
    return int(checkpoint["step"])


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(loader: fb.Loader, path: Path) -> None:
    torch.manual_seed(0)
    # A model that draws random numbers, as dropout does, must save each rank's generator too.
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, RINGS))
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    step = restore(path, parts)
    for _ in range(loader.epoch, EPOCHS):
        for points, labels in loader:  # after a restore, the rest of the saved epoch
            loss = nn.functional.cross_entropy(parallel(points), labels)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                save(path, step, parts)
                report(f"epoch {loader.epoch}, step {step}: loss {loss.item():.3f}")
    save(path, step, parts)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run this under torchrun.")
    parser.add_argument("checkpoint", type=Path, help="the file to save to, and to resume from")
    path = parser.parse_args().checkpoint

    dist.init_process_group("gloo")
    with fb.Loader(
        Rings(1500), BATCH, shuffle=True, shard="auto", workers=2, device="cpu", framework="torch"
    ) as loader:
        train(loader, path)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
