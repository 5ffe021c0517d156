"""A frozen language model that reads pictures and answers with them: GILL (Koh et al., 2023)."""
