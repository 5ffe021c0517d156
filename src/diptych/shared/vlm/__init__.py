"""Running a pretrained vision-language model of Transformers', with or without an adapter."""
