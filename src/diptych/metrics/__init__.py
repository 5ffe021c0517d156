"""Scores computed from arrays alone."""
