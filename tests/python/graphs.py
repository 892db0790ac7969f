"""PyG's containers."""

import forebay.pyg  # noqa: F401 (it can import PyG under any torch)

# isort: split
from torch_geometric.data import Batch, Data, HeteroData

__all__ = ["Batch", "Data", "HeteroData"]
