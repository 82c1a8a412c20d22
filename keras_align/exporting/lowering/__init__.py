"""Replaces the TensorFlow operations that a converter lacks with equivalent ones that it has."""
