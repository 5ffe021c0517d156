"""Readers that turn files into one sample type, and the preparation of images and text."""
