"""Importers that fill our towers from Transformers and open_clip checkpoints, without running any code of theirs."""
