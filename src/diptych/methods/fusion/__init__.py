"""Fusion models: one stream of words and regions, after UNITER (Chen et al., 2020) and its descendants."""
