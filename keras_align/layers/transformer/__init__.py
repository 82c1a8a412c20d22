"""Transformer, Weighted Transformer and Universal Transformer blocks."""
