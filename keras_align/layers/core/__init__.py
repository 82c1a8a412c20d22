"""Embeddings, position encodings, normalization, dropout and the decoder interface."""
