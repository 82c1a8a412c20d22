"""Image regions and their relations."""
