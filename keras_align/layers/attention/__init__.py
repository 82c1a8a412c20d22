"""Attention mechanisms and soft alignment."""
