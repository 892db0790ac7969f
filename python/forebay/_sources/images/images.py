"""`Images`: a dataset of image files, which a `Loader` decodes on native threads."""

import operator
import random
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from ... import _native
from ..._base.types import FilePath
from ..source import Source, check_unchanged
from .listing import OPERATION, make_listing
from .options import ImageOptions, check_bounds, check_crop, check_normalisation
from .paths import estimate_bytes
from .source import ImageSource

# Where torchvision's datasets keep the functions that they apply, and where libraries put theirs.
_TRANSFORM_ATTRIBUTES = ("transform", "target_transform", "transforms", "loader")


class Images:
    """Image files and their labels. A sample is `(image, label)`, and an image is RGB and CHW.

    A `Loader` reads, decodes, crops and resizes each on native threads, straight into its batch.
    It takes no `transform`: for that, write a subclass with its own `__getitem__`.

    Args:
        root_or_paths: A folder with a subfolder for each class, as for torchvision's ImageFolder,
            or a list of files.
        size: Of each image: a side, or `(height, width)`.
        labels: For a list of files: a number, an array or a class name for each. By default it is
            the file's index or, with `classes`, its folder's name.
        classes: The classes' names, in the order of their labels. Other subfolders are left out.
        crop: "center" is torchvision's `Resize(resize or size)`, then `CenterCrop(size)`.
            "random_resized" is its `RandomResizedCrop(size, scale, ratio)`.
        resize: Before a centre crop: the shorter side, or `(height, width)`.
        scale: The bounds of a random crop's share of the image's area.
        ratio: The bounds of its width over its height.
        random_flip: Whether to mirror half of the images.
        mean, std: In units of 0 to 1. With them, images are normalised float32; without, uint8.
        exif_rotate: Whether to turn each photo upright first, as its EXIF orientation says.
        page_cache: With False, reading leaves the page cache as it was. "auto" does so for files
            that add up to over half the memory that the process may use.
    """

    def __init__(
        self,
        root_or_paths: "FilePath | Iterable[FilePath]",
        size: int | Sequence[int] = 224,
        *,
        labels: object = None,
        classes: Iterable[str] | None = None,
        crop: Literal["center", "random_resized"] = "center",
        resize: int | Sequence[int] | None = None,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        random_flip: bool = False,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        exif_rotate: bool = False,
        page_cache: bool | Literal["auto"] = "auto",
    ) -> None:
        if not isinstance(page_cache, bool | np.bool_) and page_cache != "auto":
            raise ValueError(
                f'{OPERATION}: page_cache is {page_cache!r:.80}. Give True, False or "auto".'
            )
        options = ImageOptions(
            *check_crop(size, crop, resize),
            check_bounds("scale", scale, may_be_zero=True),
            check_bounds("ratio", ratio, may_be_zero=False),
            bool(random_flip),
            bool(exif_rotate),
            check_normalisation(mean, std),
        )
        paths, numbers, self._classes = make_listing(root_or_paths, labels, classes)
        if isinstance(page_cache, str):
            page_cache = estimate_bytes(paths) <= _native.resource_limits()[1] // 2
        self._source = ImageSource(paths, numbers, options, bool(page_cache))

    def __setattr__(self, name: str, value: object) -> None:
        """Refuses an attribute that nothing would read."""
        kind = type(self)
        is_transform = name in _TRANSFORM_ATTRIBUTES
        if kind is Images:
            is_ignored = not name.startswith("_")
        else:
            has_setter = hasattr(getattr(kind, name, None), "__set__")
            is_indexed_here = kind.__getitem__ is Images.__getitem__
            is_ignored = is_transform and value is not None and is_indexed_here and not has_setter
        if is_ignored:
            remedy = (
                "Pass crop=, random_flip=, mean= and std= to Images, transform each batch in the "
                "loop, or write a subclass whose __getitem__ applies it."
                if is_transform
                else "Make a new Images with the arguments that you want, or keep it in a subclass."
            )
            raise AttributeError(f"{OPERATION}: setting {name!r} would have no effect. {remedy}")
        super().__setattr__(name, value)

    @property
    def paths(self) -> Sequence[str]:
        """Each sample's file, as an absolute path."""
        return self._source.paths

    @property
    def labels(self) -> np.ndarray:
        """Each sample's label, read-only."""
        return self._source.labels

    @property
    def classes(self) -> list[str] | None:
        """The classes' names, in the order of their labels. None if they have no names."""
        return self._classes

    @property
    def class_to_idx(self) -> dict[str, int]:
        """Each class's label, by its name. Empty if the classes have no names."""
        return {name: label for label, name in enumerate(self._classes or ())}

    @property
    def page_cache(self) -> bool:
        """Whether reads go through the page cache."""
        return self._source.page_cache

    def __len__(self) -> int:
        return len(self._source.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Any]:
        """Here, a random crop or flip is drawn from Python's `random`, which workers seed."""
        source, place = self._source, operator.index(index)
        length = len(source.paths)
        if not -length <= place < length:
            raise IndexError(f"{OPERATION}: there are {length} images, so no image {place}.")
        is_random = source.options.random_crop or source.options.random_flip
        image = source.load(place % length, random.getrandbits(64) if is_random else 0)
        label = source.labels[place]
        return image, int(label) if isinstance(label, np.int64) else label.copy()

    def __repr__(self) -> str:
        source = self._source
        return f"<forebay.Images of {len(source.paths):,} files, as {source.dtype} {source.shape}>"

    def _as_source(self) -> Source:
        """Raises NotNative, unless indexing it is known to give just its files and labels."""
        check_unchanged(self, Images)
        return _ImagesSource(self)


class _ImagesSource(Source):
    is_native = True

    def __init__(self, images: Images) -> None:
        self._images = images

    @property
    def dataset(self) -> Images:
        return self._images

    def describe(self) -> str:
        return f"{len(self._images):,} image files"

    def native(self) -> ImageSource:
        return self._images._source
