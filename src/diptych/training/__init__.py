"""The trainer, and all that it does for any method."""
