"""One function per command: wiring only."""
