"""LiteRT export."""
