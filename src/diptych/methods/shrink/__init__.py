"""Distillation with pruning, after TinyCLIP (Wu et al., 2023)."""
