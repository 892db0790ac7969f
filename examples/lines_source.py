"""A source of your own: the lines of a text file, for both loaders."""

import os
from collections.abc import Sequence

import numpy as np

import forebay as fb
from forebay._sources.source import Source


class Lines(Source):
    """Each sample is a line of a UTF-8 file, without its ending.

    It holds only a path and the lines' offsets, so it pickles, and threads can share it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        with open(self.path, "rb") as file:
            offsets = np.cumsum([0, *map(len, file)])
        self._starts, self._sizes = offsets[:-1], np.diff(offsets)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> str:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[str]:
        with open(self.path, "rb", buffering=0) as file:
            lines = [os.pread(file.fileno(), self._sizes[i], self._starts[i]) for i in indices]
        return [line.decode().removesuffix("\n").removesuffix("\r") for line in lines]

    def describe(self) -> str:
        return f"{len(self):,} lines of {os.path.basename(self.path)}"


def main() -> None:
    with fb.Loader(Lines(__file__), 8, workers=2) as loader:
        print(loader.explain())
        print(sum(map(len, loader)), "lines were read")


if __name__ == "__main__":
    main()
