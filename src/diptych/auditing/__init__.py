"""Finding what is wrong with a dataset, from its images and their embeddings."""
