"""`forebay demo`: loops with and without Forebay, on NumPy alone."""

import sys

from ... import __version__
from .. import gpus
from . import loading, reading_ahead, uploading


def run() -> bool:
    """Prints a table for each part. False if loops saw different data, or the GPU failed."""
    print(f"Forebay {__version__}, with NumPy and no framework. {_devices()}", flush=True)
    try:
        reading_ahead.run()
        loading.run()
        if gpus.visible():
            uploading.run()  # last, so that no worker is forked from a process with a CUDA context
    except RuntimeError as error:
        print(f"forebay demo: {error}", file=sys.stderr)
        return False
    return True


def _devices() -> str:
    if not gpus.visible():
        return "Device: the CPU.\nUploads are left out: there is no GPU. `forebay doctor` says why."
    return f"Device: the CPU, then a GPU.\nThe GPU is {gpus.describe(uploading.GPU)}."
