"""Every name of torch's that Forebay uses and torch does not promise to keep.

Where one is missing, the result is the same, only slower.
"""

import importlib
from typing import Any

import torch


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"torch.utils.data.{module}"), name, None)
    except ImportError:
        return None


def stack_privately() -> None:
    """In a worker, makes `default_collate` stack into ordinary memory."""
    functions = _find("_utils.collate", "default_collate_fn_map")
    stock = _find("_utils.collate", "collate_tensor_fn")
    if not functions or functions.get(torch.Tensor) is not stock:
        return

    def stack(batch: Any, **options: Any) -> Any:
        if batch[0].is_nested or batch[0].layout is not torch.strided:
            return stock(batch, **options)  # which refuses them
        return torch.stack(batch)

    functions[torch.Tensor] = stack
