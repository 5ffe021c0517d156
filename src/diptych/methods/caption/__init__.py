"""Captioning from text alone: MultiCapCLIP (Yang et al., 2023)."""
