"""Training a dual encoder on images and texts, for every method that does so."""
