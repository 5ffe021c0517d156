"""Training a dual encoder on images and texts: what `train clip` and `shrink` share."""
