"""Decides which of a batch's arrays stay on the host."""

from collections.abc import Iterable
from typing import Any

from ._containers import namedtuple_type
from ._nest import Spec, all_paths


class KeepOnHost:
    """A path keeps everything beneath it. A namedtuple's fields go by name or by position."""

    def __init__(self, operation: str, paths: Any) -> None:
        listed = [paths] if isinstance(paths, str | int) else () if paths is None else paths
        listed = list(listed) if isinstance(listed, Iterable) else [listed]
        if not all(isinstance(path, str | int) for path in listed):
            raise TypeError(
                f"{operation}: keep_on_host is {paths!r}. Give leaf paths, such as "
                '["lengths", "meta.id", "1"].'
            )
        self._operation = operation
        self.paths = frozenset(map(str, listed))
        self._unmatched = set(self.paths)  # later batches may lack a leaf that the first one had

    def select(self, spec: Spec) -> list[bool]:
        """One flag for each array. Raises ValueError for a path that has never matched."""
        flags: list[bool] = []
        self._visit(spec, [(path, f"{path}.") for path in self.paths], False, flags)
        if self._unmatched:
            known = all_paths(spec)
            listing = ", ".join(f'"{path}"' for path in known[:20]) + ", ..." * (len(known) > 20)
            raise ValueError(
                f'{self._operation}: keep_on_host names "{min(self._unmatched)}", but the batch '
                + (f"has only {listing}." if known else "has no parts.")
            )
        return flags

    def _visit(
        self, spec: Spec, wanted: list[tuple[str, str]], kept: bool, flags: list[bool]
    ) -> None:
        """`wanted` pairs each path that leads through this node with what is left of it."""
        if spec is None:
            flags.append(kept)
            return
        build, state, keys, children = spec
        named = namedtuple_type(build, state)
        for index, (key, child) in enumerate(zip(keys, children, strict=True)):
            # torch's recurrent layers need this one on the CPU.
            keep = kept or (key == "batch_sizes" and named and named.__name__ == "PackedSequence")
            names = (f"{key}.", f"{index}.") if named else (f"{key}.",)
            below = [
                (path, rest.removeprefix(name))
                for path, rest in wanted
                for name in names
                if rest.startswith(name)
            ]
            matched = [path for path, rest in below if not rest]
            self._unmatched.difference_update(matched)
            self._visit(child, below, bool(keep or matched), flags)
