"""Greedy search, beam search and sampling. `beam_search` imports Keras, so only the options are imported here."""

from keras_align.generation.options import SearchOptions

__all__ = ["SearchOptions"]
