"""PyG's containers. Importing PyG calls torch.jit.script, which torch 2.16 no longer has."""

from unittest import mock

import torch

with mock.patch.object(torch.jit, "script", lambda scripted: scripted, create=True):
    from torch_geometric.data import Batch, Data, HeteroData

__all__ = ["Batch", "Data", "HeteroData"]
