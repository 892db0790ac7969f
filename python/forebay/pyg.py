"""Feature tables for PyTorch Geometric."""

from ._pyg.batches import prefetch
from ._pyg.store import FeatureStore

__all__ = ["FeatureStore", "prefetch"]
