"""The only code that depends on TensorFlow, JAX or torch specifics below the exporters and the trainer."""
