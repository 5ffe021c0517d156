"""Tuning a pretrained vision-language model, with LoRA (Hu et al., 2021) or in full."""
