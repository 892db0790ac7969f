"""JPEG files, with a random resized crop and a flip; or `images FOLDER` for your own"""

import os
from collections.abc import Sequence
from functools import partial

from .. import photos
from ..image_loaders import LIMIT, SIZE, TF_DATA, TORCHVISION, contenders
from ..model import Case, faster, within

CASES = [
    Case(
        f"64 JPEG files of 500 x 375, to {SIZE}",
        photos.paths_and_labels,
        contenders(64),
        batches=40,
        warm_up=8,
        targets=[faster(2.5, TORCHVISION), faster(1.5, TF_DATA), within(1.4, LIMIT)],
        is_genuine=partial(photos.matches_labels, SIZE),
        files=partial(photos.made_up, 96, 500, 375, 1.0),
    )
]


def cases_for(folder: str) -> Sequence[Case]:
    paths = photos.first_files(folder)
    size = sum(map(os.path.getsize, paths)) // len(paths)
    batch_size = 64 if size < 250_000 else 16 if size < 1_000_000 else 2
    return [
        Case(
            f"{batch_size} at a time of {len(paths)} files in {folder}, {size // 1000:,} kB each",
            photos.paths_and_labels,
            contenders(batch_size, all(map(photos.is_jpeg, paths))),
            batches=40,
            warm_up=8,
            is_genuine=partial(photos.has_shape, SIZE),
            files=partial(photos.linked, paths),
        )
    ]
