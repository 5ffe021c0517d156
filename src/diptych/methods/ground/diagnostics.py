"""What a grounding step logs beside its losses. Shapes: I images, T texts, embedding width E."""

import torch
from torch import Tensor

from diptych.losses.contrastive import Matches
from diptych.methods.ground.network import GroundNetwork
from diptych.models.transfer import to_device


@torch.no_grad()
def retrieval_accuracies(images: Tensor, texts: Tensor, matches: Matches) -> dict[str, Tensor]:
    """How often a pair ranks first, or among five, in each direction. Other true matches do not count."""
    scores = images.float() @ texts.float().T  # [I,T]
    image_of, text_of = to_device(matches.pairs, scores.device).unbind(1)
    true = scores[image_of, text_of][:, None]
    scores[tuple(to_device(matches.known, scores.device).unbind(1))] = -torch.inf
    ranks = {"image_to_text": (scores[image_of] >= true).sum(1), "text_to_image": (scores.T[text_of] >= true).sum(1)}
    return {
        f"{direction}_top{count}": 100 * (own < count).float().mean()
        for direction, own in ranks.items()
        for count in (1, 5)
    }


@torch.no_grad()
def embedding_norms(network: GroundNetwork, images: Tensor) -> dict[str, Tensor]:
    """The mean lengths of what the language model reads. Those far from its own tokens' are a sign of trouble."""
    count = network.config.img_tokens
    lengths = network.inputs(images).float().norm(dim=1)
    own = {"img_token_norm": lengths[:count], "prefix_norm": lengths[count:]}
    return {"token_norm": network.row_norms[0]} | {name: part.mean() for name, part in own.items() if len(part)}
