"""A frozen encoder's embeddings of boxes. Shapes: B images, R boxes, P patches, widths D and E."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from diptych.data.media.images import ImageLike, open_image
from diptych.data.questions.region_stores import Floats
from diptych.models.encoder import Encoder
from diptych.models.layout import Layout, Tokens
from diptych.models.transformers_encoder import AnyEncoder, TransformersEncoder

_BOXES_AT_ONCE = 64


def grid_boxes(side: int) -> Floats:
    """The whole image, and then its cells, row by row."""
    cells = [(x, y, x + 1, y + 1) for y in range(side) for x in range(side)]
    return np.concatenate([[[0, 0, 1, 1]], np.reshape(cells, (-1, 4)) / max(side, 1)]).astype(np.float32)


def patches_in(boxes: Floats, side: int) -> Tensor:
    """[R,P] True where a patch's centre is in the box. A box between two centres gets the patch that it lies on."""
    centres = (torch.arange(side) + 0.5) / side
    corners = torch.from_numpy(boxes)
    inside = (corners[:, :2, None] <= centres) & (centres < corners[:, 2:, None])  # [R,2,side]
    middles = ((corners[:, :2] + corners[:, 2:]) / 2 * side).long().clamp(0, side - 1)
    inside |= ~inside.any(2, keepdim=True) & (torch.arange(side) == middles[:, :, None])
    return (inside[:, 1, :, None] & inside[:, 0, None, :]).flatten(1)


def pool_boxes(encoder: AnyEncoder, images: Sequence[ImageLike], boxes: Sequence[Floats]) -> list[Floats]:
    """[R,E] for each image, whose first box is all of it. They have unit norm, in the encoder's joint space."""
    if isinstance(encoder, TransformersEncoder):
        return [
            encoder.embed_images(_crops(image, image_boxes)) for image, image_boxes in zip(images, boxes, strict=True)
        ]
    return [
        embeddings
        for part in encoder.image_batches(len(images))
        for embeddings in _pool(encoder, images[part], boxes[part])
    ]


@torch.no_grad()
def _pool(encoder: Encoder, images: Sequence[ImageLike], boxes: Sequence[Floats]) -> list[Floats]:
    """The tower runs once. Its own head then reads each box's patches, in place of all."""
    tower = encoder.model.eval().image
    pooled = []
    uncropped = tower.config.preprocess.model_copy(update={"fit": "squash"})
    with encoder.runtime.autocast():
        tokens = tower(encoder.load_images(images, uncropped.pixels), stop=0)
        tokens = replace(tokens, layout=replace(tokens.layout, may_merge=False))
        tokens = encoder.image_runner.run(tokens, stop=tower.depth - 1)
        tokens = tower.transformer(tokens, tower.depth - 1)
        for hidden, image_boxes in zip(tokens.layout.pad(tokens.hidden), boxes, strict=True):
            members = torch.nn.functional.pad(
                patches_in(image_boxes, tower.config.grid), (int(tower.config.class_token), 0)
            )
            members[0] = torch.arange(members.shape[1]) == 0 if tower.pooled_token == "first" else True
            embeddings = []
            for part in (members[:1], *members[1:].split(_BOXES_AT_ONCE)):
                if len(part):
                    patches = Tokens(hidden[part.nonzero()[:, 1]], Layout.of_lengths(part.sum(1), tower.device))
                    embeddings.append(tower(patches, tower.depth).hidden)
            pooled.append(torch.cat(embeddings).cpu().numpy())
    return pooled


def _crops(source: ImageLike, boxes: Floats) -> list[ImageLike]:
    image = open_image(source)
    corners = boxes * np.tile(image.size, 2)
    corners[:, :2] = np.minimum(corners[:, :2], np.array(image.size) - 1)
    corners[:, 2:] = np.maximum(corners[:, 2:], corners[:, :2] + 1)
    return [image.crop(tuple(box)) for box in corners.tolist()]
