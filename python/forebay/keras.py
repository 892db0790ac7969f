"""Forebay for Keras 3: `model.fit(forebay.keras.dataset(loader), epochs=10)`."""

from ._integrations.keras import dataset

__all__ = ["dataset"]
