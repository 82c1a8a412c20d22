"""One builder per translator architecture."""
