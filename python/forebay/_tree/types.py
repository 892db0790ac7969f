"""The types by which containers are taken apart and put together again."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Nest: TypeAlias = Any  # a user's batch or sample, or any part of one
State: TypeAlias = Any  # what a builder needs besides the children; each has its own kind
Keys: TypeAlias = Sequence[Any]  # a range for a sequence

Build = Callable[[State, Keys, list[Nest]], Nest]  # makes a container of these children
Opened = tuple[Build, State, Keys, Sequence[Nest]]  # a container, with its children
Opener = Callable[[Nest], Opened]
