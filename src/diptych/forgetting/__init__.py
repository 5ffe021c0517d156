"""Measuring and limiting what a pretrained encoder forgets."""
