"""What the DataLoader must know of Lightning, which is never imported here.

Each function looks at something private, and does nothing if that is not as expected.
"""

import inspect
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

_CALLERS_TO_THE_LOOP = 8


def advertise(init: Any, options: Iterable[inspect.Parameter]) -> None:
    """Lightning takes a subclass's `**kwargs` to be torch's alone, and would drop ours."""
    signature = inspect.signature(init)
    *named, last = signature.parameters.values()
    added = [option for option in options if option.name not in signature.parameters]
    if added and last.kind is last.VAR_KEYWORD:
        init.__signature__ = signature.replace(parameters=[*named, *added, last])


def replace_argument(loader: Any, spent: Any, replacement: Any) -> None:
    """In a `*_dataloader` hook, Lightning records the arguments, to pass them a second time."""
    recorded = vars(loader).get("__pl_saved_kwargs", {})
    recorded.update({name: replacement for name, value in recorded.items() if value is spent})


def is_saving_a_finished_epoch() -> bool:
    """Lightning may leave an epoch early, as with `limit_train_batches`, and tells no loader.

    It would then take the rest of that epoch for the whole of the next.
    """
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_CALLERS_TO_THE_LOOP):
        if frame is None:
            break
        if frame.f_code.co_name == "on_save_checkpoint":
            loop = getattr(frame.f_locals.get("self"), "epoch_loop", None)
            return getattr(getattr(loop, "batch_progress", None), "is_last_batch", None) is True
        frame = frame.f_back
    return False
