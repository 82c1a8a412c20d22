"""Exports from JAX and torch, by rebuilding the model in a process that runs Keras on TensorFlow."""
