"""Pure tensor functions that the layers are built from."""
