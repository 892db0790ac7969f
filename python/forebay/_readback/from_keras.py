"""Keras's variables, each of which holds an array of its back end."""

from typing import Any

from .libraries import taker_for
from .snapshot import Arrival, Snapshot


def take(variable: Any, snapshot: Snapshot) -> Arrival:
    value = variable.value
    take_value = taker_for(type(value))  # type: ignore[arg-type]
    return (lambda: value) if take_value is None else take_value(value, snapshot)
