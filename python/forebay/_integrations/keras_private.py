"""Every name of Keras's trainers that Forebay uses and Keras does not promise to keep.

Importing it raises ImportError if they no longer work as Forebay expects.
"""

import sys
from collections.abc import Mapping

import keras

from .._frameworks.releases import require_supported

__all__ = ["DataAdapter", "data_adapter_utils", "fit_arguments"]

require_supported("keras")

_CHANGED = (
    f"forebay.keras: Keras {keras.__version__} has changed how it takes a data adapter. Upgrade "
    "Forebay, or install an older Keras."
)

try:
    from keras.src.trainers.data_adapters import data_adapter_utils
    from keras.src.trainers.data_adapters.data_adapter import DataAdapter
    from keras.src.trainers.epoch_iterator import EpochIterator
except ImportError as error:
    raise ImportError(_CHANGED) from error


def fit_arguments(adapter: object) -> Mapping[str, object]:
    """For an adapter's `num_batches`: the arguments of `fit`, if that is taking the adapter now.

    Keras gives an adapter none of them and has no hook, so they are read from its frame.
    """
    given = sys._getframe(2).f_locals
    return given if given.get("x") is adapter else {}


class _Probe(DataAdapter):  # type: ignore[misc]
    seen: Mapping[str, object] = {}

    @property
    def num_batches(self) -> None:
        self.seen = dict(fit_arguments(self))


def _check_fit_arguments() -> None:
    probe, given = (
        _Probe(),
        {"y": 2, "sample_weight": 3, "class_weight": 4, "steps_per_execution": 5},
    )
    try:
        EpochIterator(probe, steps_per_epoch=1, **given)
    except Exception as error:
        raise ImportError(_CHANGED) from error
    if any(probe.seen.get(name) != value for name, value in given.items()):
        raise ImportError(_CHANGED)


_check_fit_arguments()
