"""Scoring of models through small interfaces, so that every method can use it."""
