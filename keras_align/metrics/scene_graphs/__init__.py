"""SPICE: parsing captions into scene graphs, and the F-score between graphs."""
