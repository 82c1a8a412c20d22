"""Layers for images and image regions."""
