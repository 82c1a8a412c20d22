"""Output heads, which map decoder features to token scores."""
