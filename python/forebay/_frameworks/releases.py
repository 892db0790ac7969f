"""What Forebay says when a framework is too old for it, or has changed beneath it."""

import re
import sys

from .._base.warning import warn

_OLDEST = {"torch": "2.6", "jax": "0.6.2", "tensorflow": "2.16", "keras": "3.7", "cupy": "13.0"}


def require_supported(name: str) -> None:
    """Raises ImportError if the release that the program has imported is too old."""
    version, oldest = _version(name), _OLDEST.get(name, "")
    if version and _numbers(version) < _numbers(oldest):
        raise ImportError(
            f"forebay: {name} {version} is too old. Run: pip install '{name}>={oldest}', or the "
            "same for the build of it that you use."
        )


def warn_of_change(name: str, problem: object, consequence: str) -> None:
    """For a private name of a framework's that this release of it lacks."""
    warn(
        f"forebay: {name} {_version(name)} lacks something that Forebay uses ({problem}), so "
        f"{consequence}. Upgrade whichever of the two is older."
    )


def _version(name: str) -> str:
    return str(getattr(sys.modules.get(name), "__version__", ""))


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))
