"""Puts Forebay under the loaders that Hugging Face's libraries build for themselves."""

from ._integrations.accelerate import enable

__all__ = ["enable"]
