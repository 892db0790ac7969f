"""Files for the image workload: made-up photographs, or some of the user's own."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np

import forebay as fb
from forebay._sources.images.listing import is_image_name

from .model import FOLDER_VARIABLE, Array, Batch, Inputs

EPOCH = 8192  # the files repeat, so that no loader starts an epoch while it is timed
OWN_FILES = 256
TILE = 512


def _texture(random: np.random.Generator, slope: float) -> Array:
    """Noise whose spectrum falls as a photograph's does. It tiles."""
    frequency = np.hypot(np.fft.fftfreq(TILE)[:, None], np.fft.rfftfreq(TILE))
    spectrum = np.fft.rfft2(random.standard_normal((TILE, TILE))) / (frequency + 0.02) ** slope
    noise: Array = np.fft.irfft2(spectrum)
    return noise / float(noise.std())


@contextmanager
def made_up(count: int, width: int, height: int, slope: float) -> Iterator[str]:
    """A steeper `slope` gives smaller files. File i is mostly red, green or blue by i % 3."""
    from PIL import Image

    random = np.random.default_rng(0)
    colour = np.dstack([_texture(random, slope + 0.5) for _ in range(3)])
    grey = 100 + 30 * _texture(random, slope)[..., None] + 8 * colour
    with tempfile.TemporaryDirectory(prefix="forebay-photos-") as folder:
        for number in range(count):
            tile = (grey + 50 * np.eye(3)[number % 3]).clip(0, 255).astype(np.uint8)
            tile = np.roll(tile, random.integers(TILE, size=2), (0, 1))
            pixels = np.tile(tile, (-(-height // TILE), -(-width // TILE), 1))[:height, :width]
            Image.fromarray(pixels).save(Path(folder, f"{number:04}.jpg"), quality=92)
        yield folder


def first_files(folder: str) -> list[str]:
    def walk() -> Iterator[str]:
        for parent, folders, names in os.walk(folder, followlinks=True):
            folders.sort()
            paths = (os.path.join(parent, name) for name in sorted(filter(is_image_name, names)))
            yield from filter(os.path.isfile, paths)

    if not (paths := list(islice(walk(), OWN_FILES))):
        raise ValueError(f"{folder!r} holds no image files. Give a folder that does.")
    return paths


def is_jpeg(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(3) == b"\xff\xd8\xff"
    return False


@contextmanager
def linked(paths: Sequence[str]) -> Iterator[str]:
    """Those that can be decoded. Trying them also brings them into the page cache, for all."""
    images = fb.Images(paths, 8, page_cache=True)
    with tempfile.TemporaryDirectory(prefix="forebay-photos-") as folder:
        for number, path in enumerate(paths):
            try:
                images[number]
            except OSError as error:
                print(f"  left out {error}")
            else:
                Path(folder, f"{number:04}.jpg").symlink_to(path)
        if not os.listdir(folder):
            raise ValueError("none of those files can be decoded. Give another folder.")
        yield folder


def paths_and_labels() -> Inputs:
    """A file's label is its number."""
    paths = np.array(sorted(map(str, Path(os.environ[FOLDER_VARIABLE]).iterdir())))
    labels = np.arange(EPOCH) % len(paths)
    return [paths[labels], labels]


def has_shape(size: int, _inputs: Inputs, batch: Batch) -> bool:
    """In either layout, since each contender delivers the one that is cheapest for it."""
    return batch[0].shape[1:] in ((3, size, size), (size, size, 3))


def matches_labels(size: int, inputs: Inputs, batch: Batch) -> bool:
    images, labels = batch
    colours = images.mean((2, 3) if images.shape[1] == 3 else (1, 2))
    return has_shape(size, inputs, batch) and np.array_equal(colours.argmax(1), labels % 3)
