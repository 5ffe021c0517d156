"""Contrastive training of a dual encoder: CLIP, SigLIP and FLIP's masking."""
