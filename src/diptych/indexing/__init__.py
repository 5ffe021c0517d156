"""The embedding index."""
