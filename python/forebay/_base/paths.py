"""Checks the paths that users give."""

import os
import reprlib

from .types import FilePath

MAX_PATH_LENGTH = 4096  # Linux's


def check_path(operation: str, what: str, given: FilePath) -> str:
    """Returns it as text. Refuses what no file can be named, such as a file's contents."""
    path = os.fsdecode(given)
    if "\0" in path or len(path) > MAX_PATH_LENGTH:
        problem = "holds a NUL" if "\0" in path else f"has {len(path):,} characters"
        raise ValueError(
            f"{operation}: {what}, {reprlib.repr(given)}, {problem}, so it is no path. If it is a "
            "file's contents, write them to a file, and give its path."
        )
    return path
