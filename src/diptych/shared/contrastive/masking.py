"""FLIP's masking (Li et al., 2023): dropped patches and tokens are never computed."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.models.config import TextTowerConfig
from diptych.models.text_tower import TextInput


def kept_count(total: int, ratio: float) -> int:
    # The nudge keeps 10 x (1 - 0.9) from rounding down to 0.
    return max(1, math.floor(total * (1 - ratio) + 1e-9))


def draw_patches(random: np.random.Generator, images: int, patches: int, ratio: float) -> Tensor:
    """[images,kept]: a uniform choice without replacement, drawn afresh for each image."""
    order = random.random((images, patches), dtype=np.float32).argsort(axis=1)
    return torch.from_numpy(np.sort(order[:, : kept_count(patches, ratio)], axis=1))


def text_window(config: TextTowerConfig) -> int:
    """The positions, padding included, that a text mask's ratio refers to."""
    return config.positions if config.attends_to_padding else config.rules.max_length


def mask_text(
    text: TextInput, word_counts: Tensor, noise: Tensor, config: TextTowerConfig, ratio: float, padding_first: bool
) -> TextInput:
    """Keep the positions with the lowest `noise`, [B,window] in [0,1), and always the pooled one."""
    window = noise.shape[1]
    priority = noise
    if padding_first:
        priority = noise + (torch.arange(window) >= word_counts[:, None])
    pooled = text.lengths - 1 if config.pooling == "last" else torch.zeros_like(text.lengths)
    priority = priority.scatter(1, pooled[:, None], -1.0)
    kept = priority.argsort(dim=1, stable=True)[:, : kept_count(window, ratio)].sort(dim=1).values  # [B,kept]
    ids = F.pad(text.ids, (0, window - text.ids.shape[1])).gather(1, kept)
    # Sorting has put any kept padding last, where a tower that packs its text leaves it out.
    return TextInput(ids, kept, (kept < text.lengths[:, None]).sum(1))
