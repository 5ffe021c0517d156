"""The transformer, the towers built from it, and how they are stored and imported."""
