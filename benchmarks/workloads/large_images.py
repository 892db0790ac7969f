"""12-megapixel JPEG files, with a random resized crop and a flip"""

from functools import partial

from .. import photos
from ..image_loaders import SIZE, TORCHVISION, contenders
from ..model import Case, faster

CASES = [
    Case(
        f"2 JPEG files of 4000 x 3000, to {SIZE}",
        photos.paths_and_labels,
        contenders(2),
        batches=40,
        warm_up=8,
        targets=[faster(4, TORCHVISION)],
        is_genuine=partial(photos.matches_labels, SIZE),
        files=partial(photos.made_up, 6, 4000, 3000, 2.0),
    )
]
