"""Trains on a folder of images: train_images.py [FOLDER]

FOLDER holds `train` and `val`, each with a subfolder for each class. Without it, the example writes
a folder of handwritten digits.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import forebay as fb

SIZE, EPOCHS = 16, 8
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalise(nn.Module):
    """Images travel as uint8, a quarter of the bytes, and become floats on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(255 * torch.tensor(MEAN).view(3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(STD).view(3, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (images - self.mean) / self.std


def train(root: Path) -> None:
    training = fb.Images(root / "train", SIZE, crop="random_resized", scale=(0.8, 1.0))
    held_out = fb.Images(root / "val", SIZE, classes=training.classes)
    classes = len(training.class_to_idx)
    print(f"{len(training)} images of {classes} classes")

    torch.manual_seed(0)
    model = nn.Sequential(
        Normalise(), nn.Flatten(), nn.Linear(3 * SIZE**2, 128), nn.ReLU(), nn.Linear(128, classes)
    )
    with fb.Loader(training, 64, shuffle=True, on_error="skip", framework="torch") as loader:
        model.to(loader.device)  # the GPU, if there is one
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(EPOCHS):
            for images, labels in loader:
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                torch.autograd.backward(loss)
                optimizer.step()
        print(f"{loader.stats()['batches']} steps on {loader.device}")

    with fb.Loader(held_out, 128, framework="torch") as loader, torch.no_grad():
        correct = sum(int((model(x).argmax(1) == y).sum()) for x, y in loader)
    print(f"held-out accuracy: {correct / len(held_out):.3f}")


def write_digits(root: Path) -> None:
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = root / ("train" if number < 1500 else "val") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels * 15).astype("uint8")).resize((40, 40))
        image.save(folder / f"{number}.jpg")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            write_digits(Path(temporary))
            train(Path(temporary))
