"""Graph and tree encoders."""
