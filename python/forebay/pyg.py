"""Feature tables for PyTorch Geometric."""

from ._integrations.pyg.batches import prefetch
from ._integrations.pyg.store import FeatureStore

__all__ = ["FeatureStore", "prefetch"]
