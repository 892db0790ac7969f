"""Checks of the arguments that users give."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex, cast


def whole_number(operation: str, name: str, value: object, least: int, most: int) -> int:
    try:
        number = operator.index(cast(SupportsIndex, value))
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{operation}: {name} is {value!r}. Give a whole number.")
    if not least <= number <= most:
        raise ValueError(f"{operation}: {name} is {number}. Give {least} to {most}.")
    return number


def check_choice(operation: str, name: str, value: object, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listing = ", ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"{operation}: {name} is {value!r}. Give one of {listing}.")
