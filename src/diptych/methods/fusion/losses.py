"""Heads with their losses. Each loss function turns a chunk's outputs into a loss for every pick.

Shapes: B sequences, N tokens, n picks, width D.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.methods.fusion.corruptions import Draft
from diptych.methods.fusion.network import FusionNetwork
from diptych.methods.fusion.sequences import NO_PLACES, Kind, Packed, pack
from diptych.methods.fusion.shape import KNOWLEDGE, Head
from diptych.methods.fusion.transport import transport_distance
from diptych.metrics.ranks import Indices
from diptych.models.transfer import to_device, to_device_like

_SOFT_WORDS_WEIGHT = 1000  # UC2's, on the mean over the tokens


@dataclass(frozen=True)
class Chunk:
    drafts: list[Draft]
    weight: float = 1.0  # 0 if it is only there so that every process makes as many passes
    rivals: tuple[Tensor, dict[int, int]] | None = None  # for mrm-nce: features, and where each row's begin

    @cached_property
    def packed(self) -> Packed:
        sequences = [sequence for draft in self.drafts for sequence in draft.sequences]
        share_regions = self.drafts[0].options.adversarial is None  # Each sequence has its own perturbation.
        return pack(sequences, share_regions=share_regions)


@dataclass(frozen=True)
class Outputs:
    network: FusionNetwork
    chunk: Chunk
    hidden: Tensor  # [N,D], or [B,D] for an objective that reads whole sequences only
    matched_fraction: float = 0.5  # of the whole batch

    def tensor(self, values: object) -> Tensor:
        tensor = to_device(torch.as_tensor(np.asarray(values)), self.hidden.device)
        return tensor.to(self.network.words.dtype) if tensor.is_floating_point() else tensor

    def picked(self, kind: Kind, head: Head) -> tuple[Tensor, Tensor, Indices]:
        """The head's outputs at the picks alone, their truths, and their drafts' places."""
        chosen = [(place, draft.picks[kind]) for place, draft in enumerate(self.chunk.drafts) if kind in draft.picks]
        starts = self.chunk.packed.starts(kind)
        rows = np.concatenate([NO_PLACES, *(starts[place] + picks.places for place, picks in chosen)])
        owners = np.concatenate([NO_PLACES, *(np.full(len(picks.places), place) for place, picks in chosen)])
        truths = np.concatenate([picks.truths for _, picks in chosen]) if chosen else NO_PLACES
        return self.network.head(head, self.hidden.index_select(0, self.tensor(rows))), self.tensor(truths), owners

    def pooled(self, head: Head) -> tuple[Tensor, Tensor, Indices]:
        """The head's outputs for whole sequences, their labels, and their drafts' places."""
        drafts = self.chunk.drafts
        packed = self.chunk.packed
        pooled = self.hidden if len(self.hidden) == len(packed.sizes) else self.network.pooled(self.hidden, packed)
        owners = np.repeat(np.arange(len(drafts)), [len(draft.sequences) for draft in drafts])
        labels = [label for draft in drafts for label in draft.labels]
        return self.network.head(head, pooled, packed), self.tensor(labels), owners


@dataclass(frozen=True)
class HeadLoss:
    losses: Tensor  # [n]
    hits: Tensor  # [n] from 0 to 1; for a vector, its cosine
    owners: Indices  # [n] places among the drafts
    outputs: Tensor  # what adversarial training keeps steady
    kind: Literal["softmax", "sigmoid", "regression"] = "softmax"
    truths: Tensor | None = None  # [n] the right class, if there is one
    notes: dict[str, Tensor] = field(default_factory=dict)  # each is averaged over its own entries


LossFunction = Callable[[Outputs], list[HeadLoss]]


def _cross_entropy(logits: Tensor, truths: Tensor, owners: Indices) -> HeadLoss:
    return HeadLoss(
        F.cross_entropy(logits, truths, reduction="none"), logits.argmax(1) == truths, owners, logits, truths=truths
    )


def _divergence(logits: Tensor, chances: Tensor, owners: Indices, weight: float) -> HeadLoss:
    losses = weight * F.kl_div(logits.log_softmax(1), chances, reduction="none").sum(1)
    truths = chances.argmax(1)
    return HeadLoss(losses, logits.argmax(1) == truths, owners, logits, truths=truths)


def _squared_error(predicted: Tensor, truths: Tensor, owners: Indices) -> HeadLoss:
    return HeadLoss(
        (predicted - truths).square().mean(1), F.cosine_similarity(predicted, truths), owners, predicted, "regression"
    )


def words(outputs: Outputs) -> list[HeadLoss]:
    return [_cross_entropy(*outputs.picked("words", "words"))]


def features(outputs: Outputs) -> list[HeadLoss]:
    predicted, truths, owners = outputs.picked("regions", "features")
    return [_squared_error(predicted, outputs.network.regions.standardised(truths), owners)]


def top_class(outputs: Outputs) -> list[HeadLoss]:
    logits, chances, owners = outputs.picked("regions", "classes")
    scored = _cross_entropy(logits, chances[:, 1:].argmax(1) + 1, owners)
    return [replace(scored, hits=logits[:, 1:].argmax(1) == chances[:, 1:].argmax(1))]


def all_classes(outputs: Outputs) -> list[HeadLoss]:
    logits, chances, owners = outputs.picked("regions", "classes")
    return [_divergence(logits, chances, owners, 1 / logits.shape[1])]


def own_region(outputs: Outputs) -> list[HeadLoss]:
    """The feature head's first half, against the projections of all rivals."""
    network = outputs.network
    chunk = outputs.chunk
    assert chunk.rivals is not None
    places = [draft.picks["regions"].places for draft in chunk.drafts]
    rows = np.concatenate(
        [start + picked for start, picked in zip(chunk.packed.starts("regions"), places, strict=True)]
    )
    truths = outputs.tensor(
        np.concatenate(
            [chunk.rivals[1][draft.row] + picked for draft, picked in zip(chunk.drafts, places, strict=True)]
        )
    )
    queries = network.heads["features"].hidden(outputs.hidden.index_select(0, outputs.tensor(rows)))  # type: ignore[operator]
    rivals = network.regions.projected(network.regions.standardised(chunk.rivals[0]))
    with torch.autocast(rivals.device.type, enabled=False):
        logits = queries @ rivals.T / chunk.drafts[0].options.nce_temperature
    scored = _cross_entropy(logits, truths, np.repeat(np.arange(len(places)), list(map(len, places))))
    notes = {
        "distance": (queries - rivals[truths]).norm(dim=1),
        "cosine": 100 * F.cosine_similarity(queries, rivals[truths]),
    }
    return [replace(scored, truths=None, notes=notes)]


def class_words(outputs: Outputs) -> list[HeadLoss]:
    return [_cross_entropy(*outputs.picked("regions", "words"))]


def soft_class_words(outputs: Outputs) -> list[HeadLoss]:
    """The softmax covers only the tokens of class names."""
    logits, chances, owners = outputs.picked("regions", "words")
    used = _used_words(outputs)
    return [_divergence(logits[:, used], chances, owners, _SOFT_WORDS_WEIGHT / len(used))]


def soft_words(outputs: Outputs) -> list[HeadLoss]:
    logits, chances, owners = outputs.picked("regions", "words")
    return [_divergence(logits, torch.zeros_like(logits).index_copy_(1, _used_words(outputs), chances), owners, 1.0)]


def knowledge(outputs: Outputs) -> list[HeadLoss]:
    """Rows may differ in which kind they have."""
    kinds = {kind for draft in outputs.chunk.drafts for kind in draft.picks}
    scored = words(outputs) if "words" in kinds else []
    if "nodes" in kinds:
        scored.append(_squared_error(*outputs.picked("nodes", "nodes")))
    return scored


def matching(against: Kind) -> LossFunction:
    """Whether a row is whole. The tokens of one kind are also aligned with those before them."""

    def compute_losses(outputs: Outputs) -> list[HeadLoss]:
        scored = _cross_entropy(*outputs.pooled("match"))
        options = outputs.chunk.drafts[0].options
        if not options.ot_weight:
            return [scored]
        distances = _distances(outputs, against)
        is_whole = scored.truths == 1
        signs = is_whole / max(outputs.matched_fraction, 1e-9) if options.ot_matched_only else 2.0 * is_whole - 1
        # On the CPU, since indexing by a mask would wait for a GPU.
        labels = np.array([label for draft in outputs.chunk.drafts for label in draft.labels])
        sides = {"matched_distance": labels == 1, "mismatched_distance": labels != 1}
        notes = {name: distances[outputs.tensor(np.flatnonzero(mask))] for name, mask in sides.items()}
        return [replace(scored, losses=scored.losses + options.ot_weight * signs * distances, notes=notes)]

    return compute_losses


def ranking(outputs: Outputs) -> list[HeadLoss]:
    """A draft's first sequence is true, and its others are negatives."""
    logits, _, owners = outputs.pooled("rank")
    options = outputs.chunk.drafts[0].options
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    negatives = np.setdiff1d(np.arange(len(owners)), firsts)
    true = logits[outputs.tensor(firsts[owners[negatives]]), 0]
    wrong = logits[outputs.tensor(negatives), 0]
    if options.rank_loss == "margin":
        losses = (options.margin + wrong.sigmoid() - true.sigmoid()).relu()
    else:
        # Each negative carries its draft's loss, so that both losses have the same picks.
        groups = outputs.tensor(owners[negatives])
        losses = true.new_zeros(len(firsts)).index_add(0, groups, (wrong - true).clamp(max=50).exp()).log1p()[groups]
    return [HeadLoss(losses, true > wrong, owners[negatives], logits, "sigmoid")]


def answering(outputs: Outputs) -> list[HeadLoss]:
    logits, _, owners = outputs.pooled("answer")
    config = outputs.network.config
    scores = torch.zeros(logits.shape)
    for row_scores, draft in zip(scores, outputs.chunk.drafts, strict=True):
        for name, score in draft.example.sample.details.answers:
            if name in outputs.network.places:
                row_scores[outputs.network.places[name]] = score
    scores = to_device_like(scores, logits)
    if config.answer_loss == "sigmoid":
        losses = F.binary_cross_entropy_with_logits(logits, scores, reduction="none").sum(1)
    else:
        losses = F.cross_entropy(logits, F.normalize(scores, p=1, dim=1), reduction="none")
    return [
        HeadLoss(losses, scores.gather(1, logits.argmax(1, keepdim=True))[:, 0], owners, logits, config.answer_loss)
    ]


def choosing(outputs: Outputs) -> list[HeadLoss]:
    return [_cross_entropy(*outputs.pooled("choice"))]


def labelling(outputs: Outputs) -> list[HeadLoss]:
    logits, _, owners = outputs.pooled("label")
    places = [outputs.network.places[draft.example.sample.label] for draft in outputs.chunk.drafts]
    return [_cross_entropy(logits, outputs.tensor(places), owners)]


def _used_words(outputs: Outputs) -> Tensor:
    names = outputs.chunk.drafts[0].class_words
    assert names is not None
    return outputs.tensor(names.used)


def _distances(outputs: Outputs, against: Kind) -> Tensor:
    """[B]. Knowledge that is text stands in for nodes."""
    packed = outputs.chunk.packed
    first_rows = []
    second_rows = []
    for draft, start in zip(outputs.chunk.drafts, packed.starts("words"), strict=True):
        sequence = draft.sequence
        places = np.arange(len(sequence))
        text = len(sequence.words)
        is_second = (places >= text) & (places < text + sequence.size("regions"))
        is_first = places < text
        if against == "nodes":
            is_second = places >= len(sequence) - sequence.size("nodes")
            is_second[:text] = sequence.words.types == KNOWLEDGE
            is_first = ~is_second
        first_rows.append(start + places[is_first])
        second_rows.append(start + places[is_second])
    first, first_real = _padded(outputs, first_rows)
    second, second_real = _padded(outputs, second_rows)
    return transport_distance(first, second, first_real, second_real)


def _padded(outputs: Outputs, rows: list[Indices]) -> tuple[Tensor, Tensor]:
    real = np.arange(max(1, *map(len, rows))) < np.array(list(map(len, rows)))[:, None]
    places = np.zeros(real.shape, np.int64)
    places[real] = np.concatenate(rows)
    return F.embedding(outputs.tensor(places), outputs.hidden), outputs.tensor(real)
