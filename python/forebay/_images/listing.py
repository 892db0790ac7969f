"""Which files an `Images` has, and their labels."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .paths import Paths

OPERATION = "Images"
EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif")


class Listing(NamedTuple):
    paths: Paths
    labels: NDArray[Any]
    classes: list[str] | None


def make_listing(root_or_paths: Any, labels: Any, classes: Any) -> Listing:
    names = None if classes is None else _check_classes(classes)
    if isinstance(root_or_paths, str | bytes | os.PathLike):
        if labels is not None:
            raise ValueError(
                f"{OPERATION}: labels go with a list of paths. A folder's are its subfolders."
            )
        return _list_folder(_absolute(os.fsdecode(root_or_paths), os.getcwd()), names)
    if not isinstance(root_or_paths, Iterable) or isinstance(root_or_paths, set | frozenset):
        raise TypeError(
            f"{OPERATION}: root_or_paths is a {type(root_or_paths).__name__}. Give a folder, or a "
            "list of files."
        )
    paths = _list_paths(root_or_paths)
    if labels is None and names is not None:
        labels = [os.path.basename(os.path.dirname(path)) for path in paths]
    return Listing(paths, *_check_labels(labels, names, len(paths)))


def is_image_name(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS) and not name.startswith("._")


def _files_under(folder: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
    """In ImageFolder's order. Follows symbolic links, but not in a circle."""
    for parent, names in sorted(_walk(folder, ancestors)):
        yield from (parent + os.sep + name for name in sorted(names))


def _walk(folder: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[tuple[str, list[str]]]:
    identity = _identity(folder)
    if identity in ancestors:
        return
    names, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_folder(entry):
                folders.append(entry.path)
            elif is_image_name(entry.name):
                names.append(entry.name)
    yield folder, names
    for inner in folders:
        yield from _walk(inner, ancestors | {identity})


def _identity(folder: str) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _is_folder(entry: "os.DirEntry[str]") -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _absolute(path: str, here: str) -> str:
    """Keeps each "..", which may follow a link."""
    return os.path.join(here, os.path.expanduser(path))


def _list_folder(root: str, classes: list[str] | None) -> Listing:
    try:
        with os.scandir(root) as entries:
            present = sorted(entry.name for entry in entries if _is_folder(entry))
    except OSError as error:
        raise type(error)(
            f"{OPERATION}: the folder {root!r} cannot be listed: {error.strerror}. Give a folder "
            "with a subfolder for each class, or a list of files."
        ) from None
    label_of = {name: label for label, name in enumerate(present if classes is None else classes)}
    counts = {name: 0 for name in present if name in label_of}
    prefix = os.path.join(root, "")

    def names() -> Iterator[str]:
        for name in counts:
            for path in _files_under(prefix + name, frozenset([_identity(root)])):
                counts[name] += 1
                yield path[len(prefix) :]

    paths = Paths(prefix, names())
    if not counts:
        wanted = "no subfolder" if classes is None else "a subfolder for none of the classes"
        raise FileNotFoundError(
            f"{OPERATION}: {root!r} has {wanted}. Put each class's images in one of its name, or "
            "give a list of files."
        )
    empty = [name for name, count in counts.items() if not count]
    if not paths or (empty and classes is None):
        shown = ", ".join(map(repr, empty[:8])) + ", ..." * (len(empty) > 8)
        raise FileNotFoundError(
            f"{OPERATION}: {root!r} has no image in {shown}. Remove such folders, or name the "
            f"wanted ones in classes=. Names must end in one of {' '.join(EXTENSIONS)}"
        )
    labels = np.array([label_of[name] for name in counts], np.int64).repeat(list(counts.values()))
    return Listing(paths, labels, list(label_of))


def _list_paths(given: Iterable[Any]) -> Paths:
    here, paths = os.getcwd(), []
    for place, path in enumerate(given):
        if not isinstance(path, str | bytes | os.PathLike):
            raise TypeError(
                f"{OPERATION}: path {place} is a {type(path).__name__}. Give files' paths, and "
                "their labels in labels=."
            )
        paths.append(_absolute(os.fsdecode(path), here))
        if "\0" in paths[-1]:
            raise ValueError(f"{OPERATION}: path {place}, {path!r}, holds a NUL, as no name can.")
    prefix, last = min(paths, default=""), max(paths, default="")
    while not last.startswith(prefix):  # what these two share, all do; it need not be a folder
        prefix = prefix[:-1]
    return Paths(prefix, (path[len(prefix) :] for path in paths))


def _check_classes(classes: Any) -> list[str]:
    ordered = isinstance(classes, Iterable) and not isinstance(classes, str | set | frozenset)
    names = list(classes) if ordered else []
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{OPERATION}: classes is {classes!r:.80}. Give a list of names.")
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"{OPERATION}: classes has {twice!r} twice. Give each name once.")
    if isinstance(classes, dict):  # such as another dataset's class_to_idx
        if set(classes.values()) != set(range(len(names))):
            raise ValueError(
                f"{OPERATION}: a dict of classes must number them from 0, with no gap."
            )
        names.sort(key=classes.__getitem__)
    return list(map(str, names))


def _check_labels(
    given: Any, classes: list[str] | None, count: int
) -> tuple[NDArray[Any], list[str] | None]:
    if given is None:
        return np.arange(count, dtype=np.int64), classes
    try:
        labels = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{OPERATION}: the labels make no array: {error}") from None
    if labels.shape[:1] != (count,):
        raise ValueError(
            f"{OPERATION}: there are {count} paths, but the labels have the shape {labels.shape}. "
            "Give one for each path."
        )
    if labels.dtype.kind in "fiub":
        return np.array(labels, labels.dtype.newbyteorder("="), order="C"), classes
    names = list(given)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{OPERATION}: the labels are {labels.dtype}. Give numbers, or all names.")
    classes = classes or sorted(set(map(str, names)))
    label_of = {name: label for label, name in enumerate(classes)}
    if unknown := set(map(str, names)) - label_of.keys():
        raise ValueError(
            f"{OPERATION}: {min(unknown)!r} is not in classes. Add it, or leave its files out."
        )
    return np.array([label_of[name] for name in names], np.int64), classes
