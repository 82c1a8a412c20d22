"""One builder per captioner architecture."""
