"""The training loop and what it needs. Nothing here names a method."""
