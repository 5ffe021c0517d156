"""WebDataset shards: tar files in which the members of a sample follow one another and share a name."""
