"""Importers that fill our towers from Transformers checkpoints, without running any code of theirs."""
