"""`forebay.pyg`. This imports PyG."""

import importlib

import torch


def _import_pyg() -> None:
    """PyG up to 2.8.1 scripts two of its classes as it is imported, and newer torch cannot.

    They work as well unscripted. torch is left as it was found.
    """
    lacks_script = not hasattr(torch.jit, "script")
    if lacks_script:
        vars(torch.jit)["script"] = lambda unscripted: unscripted
    try:
        importlib.import_module("torch_geometric")
    finally:
        if lacks_script:
            del vars(torch.jit)["script"]


_import_pyg()
