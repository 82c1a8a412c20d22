"""Text to token ids and back."""

from keras_align.text.tokenizer import SpecialIds, Tokenizer

__all__ = ["SpecialIds", "Tokenizer"]
