"""Importers of pretrained checkpoints: a config mapping and a weight mapping per architecture."""
