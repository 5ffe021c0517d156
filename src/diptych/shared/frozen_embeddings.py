"""A frozen encoder's embeddings of a whole set, made by all processes together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diptych.data.media.images import is_video
from diptych.distributed import current_world
from diptych.engine.frozen_encoder import FrozenEncoder, share_store
from diptych.losses.gathering import gather_rows


def embeddings_of(items: Sequence[Any], encoder: FrozenEncoder, frames: int) -> Tensor:
    """[n,T,E] of sentences, or of images and videos. Each process embeds a part."""
    is_text, own = isinstance(items[0], str), items[current_world().part(len(items))]
    frames = frames if not is_text and any(map(is_video, items)) else 1
    embeddings = encoder.sides[is_text].by_frame(own, frames)
    share_store(encoder.sides[is_text].store)  # Later work may divide the items in another way.
    return gather_rows(torch.from_numpy(embeddings))
