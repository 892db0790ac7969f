"""Puts Forebay under the loaders that Hugging Face's libraries build for themselves."""

from ._torch.hugging_face import enable

__all__ = ["enable"]
