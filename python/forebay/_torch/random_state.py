"""The random generators that a sampler may draw from: their states, and those as plain JSON."""

import base64
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

TORCH = "torch"
GLOBAL = (TORCH, "random", "numpy")
States = dict[str, Any]

_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def chain(sampler: Any) -> Iterator[tuple[str, Any]]:
    """A sampler and those that it wraps, with their paths."""
    path = "sampler"
    for _ in range(8):
        yield path, sampler
        attributes = getattr(sampler, "__dict__", {})
        name = next((n for n in ("batch_sampler", "sampler", "_sampler") if n in attributes), None)
        if name is None:
            return
        path, sampler = f"{path}.{name}", attributes[name]


def find(sampler: Any, generator: Any, is_stock: bool) -> dict[str, Any]:
    """By name. `generator` is the loader's own."""
    found = {} if generator is None else {"generator": generator}
    held = {
        f"{path}.{name}": value
        for path, each in chain(sampler)
        for name, value in getattr(each, "__dict__", {}).items()
        if _is_generator(type(value))  # type: ignore[arg-type]
    }
    found |= {name: value for name, value in held.items() if value is not generator}
    if not is_stock:
        return found | {TORCH: torch.default_generator, "random": random, "numpy": np.random}
    uses_global = hasattr(sampler.sampler, "generator") and not held
    return found | {TORCH: torch.default_generator} if uses_global else found


@functools.lru_cache(maxsize=256)
def _is_generator(kind: Any) -> bool:
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def capture(generators: dict[str, Any]) -> States:
    return {name: _get(generator) for name, generator in generators.items()}


def apply(generators: dict[str, Any], states: States) -> None:
    for name, generator in generators.items():
        if name in states:
            _set(generator, states[name])


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        if isinstance(state, str):
            state = torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8)
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(state)


def to_json(value: Any) -> Any:
    """`apply` takes the result too."""
    if isinstance(value, torch.Tensor):
        return base64.b64encode(value.numpy().tobytes()).decode()
    if isinstance(value, dict):
        return {key: to_json(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [to_json(each) if isinstance(each, tuple | dict) else each for each in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
