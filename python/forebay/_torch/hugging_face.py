"""Accelerate builds a stock DataLoader inside its own, whatever it was given. This swaps that one.

Reading ahead must happen there, beneath it: the outer loader flags its last batch as it yields it,
and `gather_for_metrics` and `accumulate` rely on the timing.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch.utils.data

from .._delivery import Delivery, is_prepared_by_accelerate
from .._frameworks import torch_private
from . import OPERATION
from .books import Books
from .loader import DataLoader

_Target = TypeVar("_Target")
_TRAINER_HOOKS = (
    "get_train_dataloader",
    "get_eval_dataloader",
    "get_test_dataloader",
    "get_resumed_dataloader",
)


def enable(trainer_or_loader: _Target) -> _Target:
    """Makes a `Trainer`'s loaders, or one that Accelerate has prepared, Forebay's underneath.

    It changes its argument, and returns it. Batches and their order stay as they were.
    """
    target: Any = trainer_or_loader
    if is_prepared_by_accelerate(target):
        if not go_beneath(target):
            warnings.warn(
                f"hf.enable: this loader is built on {type(target.base_dataloader).__name__}, "
                "which Forebay cannot stand in for, so it is left as it is.",
                stacklevel=2,
            )
    elif hasattr(target, _TRAINER_HOOKS[0]):
        for name in _TRAINER_HOOKS:
            method = getattr(target, name, None)
            if method is not None and not hasattr(method, "_forebay"):
                setattr(target, name, _enabling(method))
    else:
        raise TypeError(
            f"hf.enable: a {type(target).__name__} is neither a Trainer nor a loader from "
            "accelerator.prepare(). Prepare it first, or use forebay.torch.DataLoader."
        )
    return trainer_or_loader


def _enabling(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def enabled(*args: Any, **kwargs: Any) -> Any:
        loader = method(*args, **kwargs)
        return enable(loader) if is_prepared_by_accelerate(loader) else loader

    vars(enabled)["_forebay"] = True
    return enabled


def go_beneath(prepared: Any, depth: Any = 0) -> bool:
    """With a `depth`, as for `prefetch`, a loader that has no workers gets a thread."""
    base = vars(prepared).get("base_dataloader")
    if type(base) is torch.utils.data.DataLoader:
        attributes = vars(base) | {"device": None, "keep_on_host": (), "_forebay_books": Books()}
        torch_private.keep_iterator(attributes, None)
        base = _Beneath.__new__(_Beneath)
        vars(base).update(attributes)
        # One that dispatches has no device of its own: it moves batches after it has joined them.
        device = vars(prepared).get("device")
        base._gpu = device if device is not None and torch.device(device).type == "cuda" else None
        prepared.base_dataloader = base
    if type(base) is not _Beneath:
        return False
    if depth != 0:
        base._thread_depth = depth
    return True


class _Beneath(DataLoader[Any]):
    _gpu: Any = None
    _thread_depth: Any = 0

    def __iter__(self) -> Any:
        books = self._books()
        settings = str(self._gpu), self._thread_depth
        delivery = books.delivery_for(settings, self._make_delivery)
        return self._iterate(delivery, self._gpu is not None)

    def _make_delivery(self) -> Delivery:
        delivery = Delivery(
            OPERATION, self._gpu or "cpu", "torch", self._thread_depth or "auto", ()
        )
        delivery.reads_ahead = self._thread_depth != 0
        delivery.placement.tensors_only = True  # as Accelerate's own move
        return delivery

    @property
    def state_dict(self) -> Any:
        """Accelerate would take one for torchdata's, and call it at each batch."""
        raise AttributeError("state_dict")
