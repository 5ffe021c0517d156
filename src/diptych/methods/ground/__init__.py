"""A frozen language model that reads images and answers with them: GILL (Koh et al., 2023)."""
