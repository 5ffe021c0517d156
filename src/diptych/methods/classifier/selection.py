"""Choosing a mix of heads on held-out images, and scoring that whole procedure by nested cross-validation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.methods.classifier.examples import Change, Examples
from diptych.methods.classifier.folds import ALWAYS_TRAINED
from diptych.methods.classifier.heads import LOGISTIC, Heads, Key, Linear, fit_heads
from diptych.methods.classifier.mixing import CANDIDATES, MIX, Mix, fit_candidates, unvalidated_mix
from diptych.methods.classifier.pooling import tune_pooling
from diptych.models.class_head import NEVER_REJECTS

TUNED = "a mix on a tuned pooling head"
FEWEST_TO_CHOOSE = 20  # held-out images
FEWEST_FOR_A_RATE = 6
_MOST_SCORES_TO_CHOOSE = 1_000_000  # held-out images times classes
_MARGIN = 0.03  # of the loss, by which another candidate has to beat the plain mix. On few images, that is steadier.


class Space(NamedTuple):
    """All heads, as fitted in one embedding space."""

    change: Change | None
    heads: Heads
    centres: Tensor  # [C,E]


class HeldOut(NamedTuple):
    """What a fit makes of some images, in each of its spaces."""

    scores: list[dict[Key, Tensor]]
    likeness: list[Tensor]
    targets: Tensor


@dataclass(frozen=True)
class Classifier:
    change: Change | None
    head: Linear
    centres: Tensor
    least_likeness: float
    mix: Mix
    candidates: list[Mix]  # none if too few images could be held out
    validated: int  # the images that chose it

    def run(self, examples: Examples, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and whether each image is unfamiliar."""
        embeddings = _embeddings(examples, rows, self.change)
        return self.head(embeddings), (embeddings @ self.centres.T).amax(1) < self.least_likeness


class Selection:
    """A fit is known by the folds that it leaves out, so the two levels of folds share theirs."""

    def __init__(
        self, examples: Examples, folds: Tensor, seed: int, advance: Callable[[], None] = lambda: None
    ) -> None:
        self._examples = examples
        self._folds = folds
        self._seed = seed
        self._advance = advance
        self._numbers = [fold for fold in folds.unique().tolist() if fold != ALWAYS_TRAINED]
        self._fit = cache(self._fit_without)

    def classifier(
        self, false_rejections: float, val: Examples | None = None, without: int | None = None
    ) -> Classifier:
        """Chosen on `val`, or else by cross-validation. It never sees the fold `without`."""
        outside = frozenset() if without is None else frozenset([without])
        trained = self._rows_without(outside)
        spaces = self._fit(outside)
        if val is not None:
            held = [self._held_out(outside, val, torch.arange(len(val)))]
        else:
            others = (
                [fold for fold in self._numbers if fold != without] if len(self._numbers) > len(outside) + 1 else []
            )
            held = [
                self._held_out(outside | {fold}, self._examples, self._rows_in(fold), len(others)) for fold in others
            ]
        count = sum(len(part.targets) for part in held)
        is_multi_label = self._examples.is_multi_label
        candidates = _candidates(held, is_multi_label) if count >= FEWEST_TO_CHOOSE else []
        if candidates:
            mix = min(candidates, key=lambda mix: mix.loss * (1 if mix.name == MIX else 1 + _MARGIN))
        else:
            own = self._held_out(outside, self._examples, trained)
            mix = unvalidated_mix(own.scores[0], own.targets, is_multi_label)
        space = spaces[mix.is_tuned]
        likeness = [part.likeness[mix.is_tuned] for part in held]
        if count < FEWEST_FOR_A_RATE:
            likeness = [self._likeness_to_other_classes(space, trained)]
        least = _least_likeness(torch.cat(likeness), false_rejections)
        return Classifier(space.change, mix.of(space.heads), space.centres, least, mix, candidates, count)

    def nested(self, false_rejections: float) -> tuple[Tensor, Tensor]:
        """As `Classifier.run`, for every image, by a classifier that was chosen and fitted without its fold.

        The images that are always trained on get zeros.
        """
        logits = torch.zeros(len(self._examples), self._examples.classes)
        is_unfamiliar = torch.zeros(len(logits), dtype=torch.bool)
        for fold in self._numbers:
            rows = self._rows_in(fold)
            logits[rows], is_unfamiliar[rows] = self.classifier(false_rejections, without=fold).run(
                self._examples, rows
            )
        return logits, is_unfamiliar

    def out_of_fold(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Rows, their logits by the chosen mix as it was fitted without them, and that fit's class sizes."""
        mix = self.classifier(0).mix
        for fold in self._numbers if len(self._numbers) > 1 else ():
            space = self._fit(frozenset([fold]))[mix.is_tuned]
            counts = self._examples.counts(self._rows_without(frozenset([fold])))
            for rows in self._examples.chunks(self._rows_in(fold)):
                yield rows, mix.of(space.heads)(_embeddings(self._examples, rows, space.change)), counts

    def _rows_in(self, fold: int) -> Tensor:
        return (self._folds == fold).nonzero()[:, 0]

    def _rows_without(self, folds: frozenset[int]) -> Tensor:
        return torch.isin(self._folds, torch.tensor(sorted(folds), dtype=torch.long), invert=True).nonzero()[:, 0]

    @torch.no_grad()
    def _fit_without(self, folds: frozenset[int]) -> list[Space]:
        rows = self._rows_without(folds)

        def space(change: Change | None) -> Space:
            examples = self._examples.changed(change)
            return Space(change, fit_heads(examples, rows), F.normalize(examples.means(rows), dim=1))

        spaces = [space(None)]
        if self._examples.pooled is not None:
            logistic = next(head for (family, _), head in spaces[0].heads.items() if family == LOGISTIC)
            spaces.append(space(tune_pooling(self._examples, rows, logistic, self._seed)))
        self._advance()
        return spaces

    def _held_out(self, folds: frozenset[int], examples: Examples, rows: Tensor, parts: int = 1) -> HeldOut:
        """An image whose classes that fit lacks says nothing about the heads."""
        is_known = F.pad(self._examples.counts(self._rows_without(folds)) > 0, (0, 1))
        rows = rows[is_known[examples.labels[rows]].any(1)]
        rows = rows[:: 1 + parts * len(rows) * examples.classes // _MOST_SCORES_TO_CHOOSE]
        held = HeldOut([], [], examples.targets(rows))
        for space in self._fit(folds):
            embeddings = _embeddings(examples, rows, space.change)
            held.scores.append({key: head(embeddings) for key, head in space.heads.items()})
            held.likeness.append((embeddings @ space.centres.T).amax(1))
        return held

    def _likeness_to_other_classes(self, space: Space, rows: Tensor) -> Tensor:
        """A new image of a known class is at least as like some class as these are like a class not their own."""
        cosines = self._examples.embeddings[rows] @ space.centres.T
        return cosines.masked_fill(self._examples.has(rows) > 0, NEVER_REJECTS).amax(1)


def _candidates(held: Sequence[HeldOut], is_multi_label: bool) -> list[Mix]:
    targets = torch.cat([part.targets for part in held])
    plain, *tuned = (
        {key: torch.cat([scores[key] for scores in parts]) for key in parts[0]}
        for parts in zip(*(part.scores for part in held), strict=True)
    )
    candidates = fit_candidates(plain, targets, is_multi_label, list(CANDIDATES))
    for scores in tuned:
        candidates.append(replace(*fit_candidates(scores, targets, is_multi_label, [MIX]), name=TUNED, is_tuned=True))
    return candidates


def _embeddings(examples: Examples, rows: Tensor, change: Change | None) -> Tensor:
    if change is None:
        return examples.embeddings[rows]
    assert examples.pooled is not None
    return change.embeddings(*(values[0, rows] for values in examples.pooled))


def _least_likeness(likeness: Tensor, false_rejections: float) -> float:
    """The conformal quantile (Vovk et al., 2005). Where too few images give one, a normal tail goes on below them."""
    count = len(likeness)
    if not false_rejections or count < 3:
        return NEVER_REJECTS
    if rank := int(false_rejections * (count + 1)):
        return float(likeness.kthvalue(rank).values)
    further = NormalDist().inv_cdf(1 / (count + 1)) - NormalDist().inv_cdf(false_rejections)
    return max(NEVER_REJECTS, float(likeness.min() - further * likeness.std()))
