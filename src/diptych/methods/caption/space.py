"""The space that the decoder reads, in which a picture looks like a sentence. Shapes: n items, T frames, width E."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych import console
from diptych.engine.timing import fastest_of
from diptych.methods.caption.shape import SpaceConfig

MOST_IN_BANK = 100_000
_SCORES_AT_ONCE = 1 << 25
_SEARCHED_TOGETHER = 1 << 18  # sentences; a larger corpus is searched in parts, or the time would grow by its square


class FeatureSpace(nn.Module):
    text_mean: Tensor
    image_mean: Tensor
    bank: Tensor  # the corpus's vectors
    concepts: Tensor  # already centred

    def __init__(self, config: SpaceConfig) -> None:
        super().__init__()
        self.config = config
        for name in ("text_mean", "image_mean"):
            self.register_buffer(name, torch.zeros(config.width))
        self.register_buffer("bank", torch.zeros(config.bank_size, config.width))
        self.register_buffer("concepts", torch.zeros(len(config.concepts), config.width))

    def of_texts(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors.to(self.text_mean) - self.text_mean, dim=-1)

    def of_pictures(self, vectors: Tensor, averaged: bool) -> Tensor:
        """[n,T,E] -> [n,T,E], or [n,1,E] if `averaged`."""
        vectors = vectors.to(self.image_mean)
        vectors = F.normalize(vectors.mean(1, keepdim=True), dim=2) if averaged else vectors
        if self.config.gap != "projection":
            return F.normalize(vectors - self.image_mean, dim=2)
        # After DeCap (Li et al., 2023).
        blocks = vectors.flatten(0, 1).split(max(1, _SCORES_AT_ONCE // len(self.bank)))
        mixes = torch.cat([(self.config.gap_scale * block @ self.bank.T).softmax(1) @ self.bank for block in blocks])
        return self.of_texts(F.normalize(mixes, dim=1)).view_as(vectors)

    def nearest_concepts(self, features: Tensor, count: int) -> Tensor:
        """[n,T,E] -> [n,count,E], best first."""
        with torch.autocast(features.device.type, enabled=False):
            return self.concepts[(features.mean(1) @ self.concepts.T).topk(count, dim=1).indices]


def search_seconds(count: int, width: int, device: torch.device) -> float:
    """For each of `count` sentences to find its neighbours, from a short measurement."""
    among = torch.ones(min(count, 4096), width, device=device)
    seconds = fastest_of(3, lambda: (among[:256] @ among.T).topk(1, dim=1).values[0].item())
    return seconds / len(among[:256]) * min(count, _SEARCHED_TOGETHER) / len(among)


def nearest(queries: Tensor, among: Tensor) -> Tensor:
    """[n] places by dot product."""
    return torch.cat([(block @ among.T).argmax(1) for block in queries.split(max(1, _SCORES_AT_ONCE // len(among)))])


def neighbours_of(vectors: Tensor, count: int, device: torch.device) -> Tensor:
    """[n,E] -> [n,count] places of the nearest, led by the vector's own."""
    parts = -(-len(vectors) // _SEARCHED_TOGETHER)
    found = torch.empty(len(vectors), min(count, len(vectors) // parts), dtype=torch.long)
    with console.progress("Finding neighbours", len(vectors), "sentences") as meter:
        for part in range(parts):
            among = vectors[part::parts].to(device)
            for rows in torch.arange(len(among)).split(max(1, _SCORES_AT_ONCE // len(among))):
                scores = among[rows] @ among.T
                scores[torch.arange(len(rows)), rows] = torch.inf  # Two sentences may have one vector.
                found[part + parts * rows] = part + parts * scores.topk(found.shape[1], dim=1).indices.cpu()
                meter.advance(len(rows))
    return found
