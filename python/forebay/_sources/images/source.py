"""The native side of an `Images`."""

import errno

import numpy as np

from ... import _native
from ..memory_rows import rows_in_memory
from ..source import Gather
from . import pillow
from .gather import ImageGather
from .listing import OPERATION
from .options import ImageOptions
from .paths import Paths, packed


def jpeg_decoder() -> str | None:
    """What decodes JPEG files, if anything: such as "libjpeg-turbo 2.1.5" or "Pillow 11.0.0"."""
    if _native.JPEG_LIBRARY is not None:
        return _native.JPEG_LIBRARY
    try:
        import PIL
    except ImportError:
        return None
    return f"Pillow {PIL.__version__}"


class ImageSource:
    """It never changes, so any thread or forked child may use it."""

    shares_batches = True

    def __init__(
        self, paths: Paths, labels: np.ndarray, options: ImageOptions, page_cache: bool
    ) -> None:
        if jpeg_decoder() is None:
            raise ImportError(
                f"{OPERATION}: Forebay was built without libjpeg-turbo, so it needs Pillow. Run "
                "`pip install pillow`."
            )
        labels.flags.writeable = False
        self.paths, self.labels, self.options = paths, labels, options
        self.page_cache = page_cache
        self.shape = (3, *options.size)
        self.dtype = np.dtype(np.float32 if options.gain_and_bias else np.uint8)
        prefix, names, bounds = packed(paths)
        self.native = _native.ImageSet(
            prefix,
            names,
            bounds,
            rows_in_memory(OPERATION, labels),
            page_cache,
            *options,
            decodes_jpeg=_native.JPEG_LIBRARY is not None,
        )

    def __reduce__(self) -> tuple[object, ...]:
        return ImageSource, (self.paths, self.labels, self.options, self.page_cache)

    def example(self, count: int) -> tuple[np.ndarray, ...]:
        """A batch of that many, which takes no memory."""
        forms = (self.dtype, self.shape), (self.labels.dtype, self.labels.shape[1:])
        return tuple(np.broadcast_to(np.zeros((), kind), (count, *shape)) for kind, shape in forms)

    def is_stale(self) -> bool:
        return False

    def gather(
        self,
        lane: _native.Lane,
        sampler: _native.KeyedSampler | _native.QueuedSampler,
        threads: int,
        to_device: list[bool],
        skips: bool,
    ) -> Gather:
        assert isinstance(sampler, _native.KeyedSampler)  # whose keys decide the crops
        gatherer = _native.ImageGatherer(lane, self.native, sampler, threads, skips, to_device)
        return ImageGather(gatherer, self.native, self.error, threads > 0)

    def load(self, index: int, key: int) -> np.ndarray:
        """The index must be in range. `key` decides what is random."""
        image = np.empty(self.shape, self.dtype)
        try:
            if (file := self.native.from_file(index, key, image)) is not None:
                self.native.from_pixels(pillow.decode(self.native, file, key), key, image)
        except _native.BadImage as bad:
            raise self.error(index, *bad.args) from None
        return image

    def error(self, index: int, code: int, problem: str) -> Exception:
        kind = MemoryError if code == errno.ENOMEM else type(OSError(code, ""))
        return kind(f"{OPERATION}: {self.paths[index]!r} {problem}")
