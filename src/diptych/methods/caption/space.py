"""The space that the decoder reads, in which an image looks like a sentence. Shapes: n items, T frames, width E."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych import console
from diptych.engine.timing import fastest_of
from diptych.methods.caption.shape import SpaceConfig

_MOST_IN_BANK = 100_000
_RETRIEVED = 7  # sentences, of which
_FEWEST_MENTIONS = 3  # must have a concept; both are IFCap's for Flickr30k
_SCORES_AT_ONCE = 1 << 25
_SEARCHED_TOGETHER = 1 << 18  # sentences; a larger corpus is searched in parts, or the time would grow by its square


class FeatureSpace(nn.Module):
    text_mean: Tensor
    image_mean: Tensor
    bank: Tensor  # the corpus's embeddings
    concepts: Tensor  # already centred
    mentions: Tensor | None  # [bank,M] each sentence's concepts, counted from 1, and then zeros

    def __init__(self, config: SpaceConfig) -> None:
        super().__init__()
        self.config = config
        for name in ("text_mean", "image_mean"):
            self.register_buffer(name, torch.zeros(config.width))
        self.register_buffer("bank", torch.zeros(config.bank_size, config.width))
        self.register_buffer("concepts", torch.zeros(len(config.concepts), config.width))
        self.register_buffer("mentions", torch.zeros(config.bank_size, config.mentions) if config.mentions else None)

    def of_texts(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings.to(self.text_mean) - self.text_mean, dim=-1)

    def of_images(self, embeddings: Tensor, averaged: bool) -> Tensor:
        """[n,T,E] -> [n,T,E], or [n,1,E] if `averaged`."""
        embeddings = embeddings.to(self.image_mean)
        embeddings = F.normalize(embeddings.mean(1, keepdim=True), dim=2) if averaged else embeddings
        if self.config.gap != "projection":
            return F.normalize(embeddings - self.image_mean, dim=2)
        # After DeCap (Li et al., 2023).
        blocks = embeddings.flatten(0, 1).split(max(1, _SCORES_AT_ONCE // len(self.bank)))
        mixes = torch.cat([(self.config.gap_scale * block @ self.bank.T).softmax(1) @ self.bank for block in blocks])
        return self.of_texts(F.normalize(mixes, dim=1)).view_as(embeddings)

    def nearest_concepts(self, features: Tensor, count: int) -> Tensor:
        """[n,T,E] -> [n,count,E], best first."""
        with torch.autocast(features.device.type, enabled=False):
            if self.mentions is not None:
                return self._recurring_concepts(features.mean(1), self.mentions, count)
            return self.concepts[(features.mean(1) @ self.concepts.T).topk(count, dim=1).indices]

    def _recurring_concepts(self, features: Tensor, mentions: Tensor, count: int) -> Tensor:
        """Those that recur in the nearest sentences (Lee et al., 2024), and then zeros."""
        # The cosines to the centred bank, without a copy of it.
        dots = features @ self.bank.T - (features @ self.text_mean)[:, None]
        cosines = dots / self._centred_lengths.to(dots.device)
        found = mentions[cosines.topk(min(_RETRIEVED, len(self.bank)), dim=1).indices].flatten(1)  # [n,7M]
        votes = found.new_zeros(len(found), 1 + len(self.concepts)).scatter_add_(1, found.long(), found.sign())
        votes, places = votes[:, 1:].sort(dim=1, descending=True, stable=True)
        return self.concepts[places[:, :count]] * (votes[:, :count, None] >= _FEWEST_MENTIONS)

    @cached_property
    def _centred_lengths(self) -> Tensor:
        """[bank] Its rows have length 1, and are not trained."""
        mean = self.text_mean
        return (1 - 2 * (self.bank @ mean) + mean @ mean).clamp(min=1e-6).sqrt()


def kept_in_bank(count: int) -> slice:
    """An even sample of `count` rows that fits a bank."""
    return slice(None, None, 1 + count // _MOST_IN_BANK)


def search_seconds(count: int, width: int, device: torch.device) -> float:
    """For each of `count` sentences to find its neighbours, from a short measurement."""
    among = torch.ones(min(count, 4096), width, device=device)
    seconds = fastest_of(3, lambda: (among[:256] @ among.T).topk(1, dim=1).values[0].item())
    return seconds / len(among[:256]) * min(count, _SEARCHED_TOGETHER) / len(among)


def nearest(queries: Tensor, among: Tensor) -> Tensor:
    """[n] places by dot product."""
    return torch.cat([(block @ among.T).argmax(1) for block in queries.split(max(1, _SCORES_AT_ONCE // len(among)))])


def neighbours_of(embeddings: Tensor, count: int, device: torch.device) -> Tensor:
    """[n,E] -> [n,count] places of the nearest, led by the embedding's own."""
    parts = -(-len(embeddings) // _SEARCHED_TOGETHER)
    neighbours = torch.empty(len(embeddings), min(count, len(embeddings) // parts), dtype=torch.long)
    with console.progress("Finding neighbours", len(embeddings), "sentences") as meter:
        for part in range(parts):
            among = embeddings[part::parts].to(device)
            for rows in torch.arange(len(among)).split(max(1, _SCORES_AT_ONCE // len(among))):
                scores = among[rows] @ among.T
                scores[torch.arange(len(rows)), rows] = torch.inf  # Two sentences may have one embedding.
                neighbours[part + parts * rows] = part + parts * scores.topk(neighbours.shape[1], dim=1).indices.cpu()
                meter.advance(len(rows))
    return neighbours
