"""A frozen encoder's embeddings of a whole dataset, made by all ranks together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diptych.data.media.images import is_video
from diptych.distributed import current_world
from diptych.engine.frozen_encoder import FrozenEncoder, share_store
from diptych.losses.gathering import gather_rows


def embeddings_of(items: Sequence[Any], encoder: FrozenEncoder, frames: int) -> Tensor:
    """[n,T,E] of sentences, or of images and videos. Each rank embeds a part."""
    is_text = isinstance(items[0], str)
    local_items = items[current_world().part(len(items))]
    frames = frames if not is_text and any(map(is_video, items)) else 1
    side = encoder.texts if is_text else encoder.images
    embeddings = side.by_frame(local_items, frames)
    share_store(side.store)  # Later work may divide the items in another way.
    return gather_rows(torch.from_numpy(embeddings))
