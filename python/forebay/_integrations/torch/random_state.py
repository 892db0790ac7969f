"""The random generators that a sampler may draw from: their states, and those as plain JSON."""

import base64
import functools
import random
from typing import Any, TypeAlias

import numpy as np
import torch

from .samplers import AnySampler, chain

TORCH = "torch"
GLOBAL = (TORCH, "random", "numpy")
Generator: TypeAlias = Any  # torch's, Python's or NumPy's, or a module that stands for its own
State: TypeAlias = Any  # each kind has its own
Generators = dict[str, Generator]
States = dict[str, State]

_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def held(sampler: object) -> Generators:
    """The generators that are attributes of a sampler, or of one that it wraps, by path."""
    return {
        f"{path}.{name}": value
        for path, each in chain(sampler)
        for name, value in getattr(each, "__dict__", {}).items()
        if _is_generator(type(value))  # type: ignore[arg-type]
    }


def find(sampler: AnySampler, generator: torch.Generator | None, is_stock: bool) -> Generators:
    """By name. `generator` is the loader's own."""
    found, own = {} if generator is None else {"generator": generator}, held(sampler)
    found |= {name: value for name, value in own.items() if value is not generator}
    if not is_stock:
        return found | {TORCH: torch.default_generator, "random": random, "numpy": np.random}
    uses_global = hasattr(sampler.sampler, "generator") and not own
    return found | {TORCH: torch.default_generator} if uses_global else found


@functools.lru_cache(maxsize=256)
def _is_generator(kind: type) -> bool:
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def capture(generators: Generators) -> States:
    return {name: _get(generator) for name, generator in generators.items()}


def apply(generators: Generators, states: States) -> None:
    for name, generator in generators.items():
        if name in states:
            _set(generator, states[name])


def moved(generators: Generators, since: States) -> list[str]:
    """The names of those whose states are other ones now."""
    return [name for name, state in since.items() if not _equal(state, _get(generators[name]))]


def _equal(one: State, other: State) -> bool:
    if isinstance(one, dict):
        return all(_equal(each, other[key]) for key, each in one.items())
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


def _get(generator: Generator) -> State:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _set(generator: Generator, state: State) -> None:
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


def to_json(value: object) -> object:
    """`apply` takes the result too."""
    if isinstance(value, torch.Tensor):
        return base64.b64encode(value.numpy().tobytes()).decode()
    if isinstance(value, dict):
        return {key: to_json(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [to_json(each) if isinstance(each, tuple | dict) else each for each in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
