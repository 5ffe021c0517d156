"""Evaluators that ask a model for a verb, so that every method can use them."""
