"""The demo's data, and what `demo --all` trains on it."""
