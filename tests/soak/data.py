"""Samples whose every byte follows from their index and the round's salt."""

import numpy as np

SPAN, WIDEST = 1 << 20, 1 << 20
NOISE = np.random.default_rng(0).integers(0, 256, SPAN + WIDEST, np.uint8)
NOISE.flags.writeable = False
PAD = 255


class Rows:
    """A dataset of {"index", "x"}. With `ragged`, x is cut to a length that varies."""

    def __init__(self, length, width, salt, ragged=False):
        self.length, self.width, self.salt, self.ragged = length, width, salt, ragged

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        start = self._start(index)
        return {"index": np.int32(index), "x": NOISE[start : start + self._size(index)].copy()}

    def batch(self, indices):
        indices = np.asarray(indices, np.int64)
        x = np.lib.stride_tricks.sliding_window_view(NOISE, self.width)[self._start(indices)]
        if self.ragged:
            sizes = self._size(indices)
            x = np.where(np.arange(self.width) < sizes[:, None], x, PAD)[:, : sizes.max()]
        return {"index": indices.astype(np.int32), "x": x}

    def whole(self):
        return self.batch(range(self.length))

    def _start(self, index):
        return (index * 7919 + self.salt) % SPAN

    def _size(self, index):
        return 1 + self._start(index) * 31 % self.width if self.ragged else self.width


def draw(rng, most_bytes=12 << 20, ragged=False):
    """A dataset and a batch size. Leaves fall on both sides of 128 KiB, and now and then 8 MiB."""
    width = rng.choice([8, 100, 4096, 20_000, 70_001, 300_000])
    size, batches = rng.choice([1, 3, 8, 32]), rng.randint(8, 60)
    length = max(8, min(size * batches + rng.randrange(size), most_bytes // width))
    if rng.random() < 0.02:
        width, size, length = WIDEST, 9, 50
    return Rows(length, width, rng.randrange(SPAN), ragged), max(1, min(size, length // 5))


def cut(order, size):
    return [order[start : start + size] for start in range(0, len(order), size)]


def write_pictures(folder):
    """JPEG files, which are decoded natively, and a few that go to Pillow."""
    from PIL import Image

    paths = [folder / f"{number}.{'jpg' if number % 5 else 'png'}" for number in range(40)]
    for number, path in enumerate(paths):
        pixels = NOISE[number * 999 :][: 12 * 16 * 3].reshape(12, 16, 3)
        Image.fromarray(pixels).resize((100 + 7 * number, 200 - 3 * number)).save(path)
    return paths
