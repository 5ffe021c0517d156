"""Training a dual encoder on pictures and texts: what `train clip` and `shrink` share."""
