"""Checks what an `Images` is to make of each file."""

import math
from typing import NamedTuple

import numpy as np

from ..._base.arguments import whole_number
from .listing import OPERATION

LONGEST_SIDE = 16384


class ImageOptions(NamedTuple):
    size: tuple[int, int]
    random_crop: bool
    resize: tuple[int, int]  # the height and the width, or the shorter side and zero
    scale: tuple[float, float]
    ratio: tuple[float, float]
    random_flip: bool
    exif_rotate: bool
    gain_and_bias: tuple[list[float], list[float]] | None


def check_crop(
    size: object, crop: object, resize: object
) -> tuple[tuple[int, int], bool, tuple[int, int]]:
    if not isinstance(crop, str) or crop not in ("center", "random_resized"):
        raise ValueError(f'{OPERATION}: crop is {crop!r:.80}. Give "center" or "random_resized".')
    if crop != "center" and resize is not None:
        raise ValueError(
            f'{OPERATION}: resize is {resize!r:.80}, but it belongs to crop="center". Drop one '
            "of them."
        )
    height, width = sides = _sides("size", size)
    return (
        (height, width or height),
        crop != "center",
        sides if resize is None else _sides("resize", resize),
    )


def _sides(name: str, value: object) -> tuple[int, int]:
    given = list(value) if isinstance(value, tuple | list) else [value]
    if len(given) not in (1, 2) or any(isinstance(side, str | bytes) for side in given):
        raise ValueError(
            f"{OPERATION}: {name} is {value!r:.80}. Give a number, or (height, width)."
        )
    sides = [whole_number(OPERATION, name, side, 1, LONGEST_SIDE) for side in given]
    return sides[0], sides[1] if len(sides) == 2 else 0


def _numbers(value: object) -> list[float]:
    """Empty unless all are finite."""
    try:
        numbers = np.asarray(value, np.float64).ravel().tolist()
    except (TypeError, ValueError):
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def check_bounds(name: str, value: object, may_be_zero: bool) -> tuple[float, float]:
    low, high = bounds if len(bounds := _numbers(value)) == 2 else (-1.0, -1.0)
    if not (0 <= low <= high and (high if may_be_zero else low) > 0):
        raise ValueError(f"{OPERATION}: {name} is {value!r:.80}. Give (low, high), both positive.")
    return low, high


def check_normalisation(mean: object, std: object) -> tuple[list[float], list[float]] | None:
    if mean is None and std is None:
        return None
    means, stds = _channels("mean", mean), _channels("std", std)
    if min(stds) <= 0:
        raise ValueError(f"{OPERATION}: std is {std!r:.80}. Give positive numbers.")
    if max(means) > 1:
        raise ValueError(
            f"{OPERATION}: mean is {mean!r:.80}, but its units are 0 to 1. Divide it and std by "
            "255."
        )
    return [1 / (255 * s) for s in stds], [-m / s for m, s in zip(means, stds, strict=True)]


def _channels(name: str, value: object) -> list[float]:
    numbers = _numbers(value)
    if len(numbers) not in (1, 3):
        raise ValueError(
            f"{OPERATION}: {name} is {value!r:.80}. Give both mean and std, each one number or "
            "three."
        )
    return numbers * (3 // len(numbers))
