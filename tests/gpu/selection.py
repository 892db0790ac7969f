"""Chooses the tests that `make test-gpu` runs. The others are deselected, never skipped.

A test is marked `standin` for you if it, or a helper or fixture that it names, uses something that
only the stand-in driver has. Mark it yourself if it relies on the stand-in in some other way.
"""

import ast
import functools
import re
from pathlib import Path

import pytest

import standin
from forebay._tools import gpus

_OFFERED = "|".join([*standin.__all__, "__file__"])
_STANDIN_ONLY = re.compile(rf"\bstandin\.(?!(?:{_OFFERED})\b)\w|\bSTANDIN_\w")


@functools.cache
def _definitions(file):
    """The source of each top-level name, by name."""
    text, found = file.read_text(), {}
    lines = text.splitlines()
    for node in ast.parse(text).body:
        names = [node.name] if hasattr(node, "name") else []
        names += [each.id for each in getattr(node, "targets", []) if isinstance(each, ast.Name)]
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        found |= dict.fromkeys(names, "\n".join(lines[first - 1 : node.end_lineno]))
    return found


@functools.cache
def needs_standin(file, test):
    known = {}
    for helper in Path(file).parent.glob("*.py"):
        if not helper.name.startswith("test_") and helper.parent != Path(__file__).parent:
            known |= _definitions(helper)
    known |= _definitions(file)
    names = {test}
    while names:
        source = known.pop(names.pop(), "")
        if _STANDIN_ONLY.search(source):
            return True
        names |= known.keys() & re.findall(r"\w+", source)
    return False


def _can_run(item):
    if needs_standin(item.path, item.originalname):
        item.add_marker(pytest.mark.standin)
    return not (
        item.get_closest_marker("standin")
        or (item.get_closest_marker("kernels") and gpus.are_simulated())
        or any(mark.args[0] > len(gpus.visible()) for mark in item.iter_markers("gpus"))
    )


def keep_what_can_run(config, items):
    if not gpus.visible():
        raise pytest.UsageError("These tests need an NVIDIA GPU. See `forebay doctor`.")
    verdicts = {item: _can_run(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not verdicts[item]])
    items[:] = filter(verdicts.get, items)
