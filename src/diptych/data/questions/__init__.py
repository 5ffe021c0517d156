"""Readers of questions, choices and answers, and of precomputed regions."""
