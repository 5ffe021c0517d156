"""What the page does with a collection: its map, its labels and decisions, suggestions, audits and training."""
