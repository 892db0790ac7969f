"""`forebay demo`: loops with and without Forebay, on NumPy alone."""

import sys

from .. import __version__
from . import loading, reading_ahead
from .checking import DifferentDataError


def run() -> bool:
    """Prints a table for each part. False if loops that should agree saw different data."""
    print(f"Forebay {__version__}. Device: the CPU. This demo uses NumPy and no GPU.", flush=True)
    try:
        reading_ahead.run()
        loading.run()
    except DifferentDataError as error:
        print(f"forebay demo: {error}", file=sys.stderr)
        return False
    return True
