"""Training tasks: translation, captioning and relation classification."""
