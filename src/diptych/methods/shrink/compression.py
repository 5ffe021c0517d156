"""Shrinking without pruning: int8 weights, and as much token merging as validation data allows or a speed needs."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.general.inputs import general_inputs
from diptych.data.media.images import ImageLike
from diptych.data.text.tokenizer import Tokenizer
from diptych.evaluation.matching import Fitted, score_agreement, score_matching
from diptych.evaluation.remembering import RememberingEmbedder
from diptych.evaluation.scores import Choices, Embedder, Scores
from diptych.forgetting.drift import drift, probe
from diptych.methods.shrink.config import TOWERS, ShrinkOptions
from diptych.methods.shrink.refit import refit_pooling
from diptych.methods.shrink.schedules import schedules_for, tokens_computed
from diptych.methods.shrink.speed import MARGIN, Stopwatch, as_used, int8_blocks_for
from diptych.metrics.calibration import best_softmax_scale
from diptych.metrics.ranks import Embeddings
from diptych.models.config import DualEncoderConfig
from diptych.models.dual_encoder import DualEncoder
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.int8_weights import is_worth_rounding, round_in_place
from diptych.models.labelling import label_scores
from diptych.shared.contrastive.pairs import training_texts

VALIDATED_IMAGES = 64
REFITTED_IMAGES = 96
# The cosine to the teacher that a tower may lose, on the data and on general inputs alike. An error in a class's name
# moves all of its images alike, so texts may lose less.
_FREE_DISTANCE = {"image": 0.007, "text": 0.002}
_FREE_PROBABILITY = 0.005
_MOST_INT8_DISTANCE = 0.01
_LEAST_GAIN = 0.95  # In a small tower, merging costs more than it saves.
_VALIDATED_TEXTS = 48
_KEPT_IN_FLOATS = ("positions", "patches.weight")  # small, and every token depends on them


@dataclass
class Candidate:
    tower: str
    int8: bool
    merging: list[float]
    tokens: float  # the fraction that is computed
    speedup: float
    cosine: float  # to the teacher: the lower of the means on validation data and on general inputs
    score: float | None = None  # on validation data
    drift: float | None = None
    chosen: bool = False


@dataclass(frozen=True)
class _Towers:
    """The image tower of one model with the text tower of another."""

    image: Embedder
    text: Embedder

    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings:
        return self.image.embed_images(images)

    def embed_texts(self, texts: Iterable[str]) -> Embeddings:
        return self.text.embed_texts(texts)


def round_weights(model: DualEncoder) -> None:
    for name, weight in model.named_parameters():
        if is_worth_rounding(weight) and not name.endswith(_KEPT_IN_FLOATS):
            round_in_place(weight)


def refit(encoder: Encoder, teacher: Embedder, train: Dataset, options: ShrinkOptions) -> None:
    groups = [train.capped(options.calibration or REFITTED_IMAGES).images, general_inputs("anchors").images]
    groups = [stills for group in groups if (stills := [image for image in group if not image.is_video])]
    targets = teacher.embed_images([image for group in groups for image in group])
    layer = refit_pooling(encoder, groups, targets)
    if layer is not None and options.int8 and is_worth_rounding(layer.weight):
        round_in_place(layer.weight)


class Search:
    """Tries ever more merging in each tower. `teacher` embeds into the model's space, and may be the model itself."""

    def __init__(
        self,
        original: Encoder,
        tokenizer: Tokenizer,
        teacher: Embedder,
        val: Dataset,
        templates: Sequence[str],
        options: ShrinkOptions,
    ) -> None:
        self._original = original
        self._tokenizer = tokenizer
        self._teacher = RememberingEmbedder(teacher)
        self._val = val.capped(VALIDATED_IMAGES)
        self._templates = templates
        self._options = options
        self._stopwatch = Stopwatch(original)
        general = general_inputs("anchors")
        texts = list(dict.fromkeys(training_texts(self._val, templates))) if self._val.has_texts else []
        # A long text has little padding, so merging takes its words.
        long_texts = [" ".join(general.texts[start : start + 8]) for start in range(0, len(general.texts), 20)]
        self._inputs: dict[str, list[Sequence[Any]]] = {
            "image": [self._val.images, general.images],
            "text": [_spread(texts), [*_spread(general.texts), *long_texts]],
        }
        self._texts: Embedder = self._teacher  # the chosen text tower, once there is one

    def run(self, model: DualEncoder, unrounded: Encoder | None) -> list[dict[str, Any]]:
        """The candidates that were tried. `unrounded` is the model before rounding, if it is not the teacher."""
        candidates = []
        config = model.config.model_copy(update={"int8_blocks": (0, 0)})
        for tower in ("text", "image"):
            lost_before = 0.0 if unrounded is None else 1 - self._cosine(unrounded, tower)
            tried = self._climb(model, config, tower, lost_before)
            config = with_candidates(config, map(asdict, tried))
            candidates += tried
            if tower == "text":
                self._texts = RememberingEmbedder(as_used(Pretrained(model, self._tokenizer), config, self._original))
        return list(map(asdict, candidates))

    def _climb(self, model: DualEncoder, config: DualEncoderConfig, tower: str, lost_before: float) -> list[Candidate]:
        options = self._options
        shape = getattr(config, tower).transformer
        int8 = bool(options.int8 and int8_blocks_for(config)[TOWERS.index(tower)])
        best, first_scores = self._try(model, config, tower, int8, shape.merging)
        tried = [best]
        if int8 and 1 - best.cosine - lost_before > _MOST_INT8_DISTANCE:
            int8 = False
            best, first_scores = self._try(model, config, tower, int8, shape.merging)
            tried.append(best)
        unmerged = best
        wanted = MARGIN * (options.speedup or np.inf)
        must_reach = tower == "image" and options.speedup is not None
        can_merge = options.merge and (tower == "image" or config.text.can_merge)
        schedules = schedules_for(tower, shape, _tokens(config, tower)) if can_merge else []
        for schedule in schedules:
            if best.speedup >= wanted:
                break
            computed = tokens_computed(shape.with_merging(schedule), _tokens(config, tower))
            if (
                must_reach
                and schedule is not schedules[-1]
                and unmerged.speedup * unmerged.tokens / computed < 0.95 * wanted
            ):
                continue
            candidate, scores = self._try(model, config, tower, int8, schedule)
            tried.append(candidate)
            is_free = 1 - candidate.cosine - lost_before <= _FREE_DISTANCE[tower] and not _is_worse(
                first_scores, scores
            )
            if not (is_free or must_reach):
                break
            best = candidate
        if best.speedup < _LEAST_GAIN * unmerged.speedup:
            best = unmerged
        best.chosen = True
        return tried

    def _try(
        self, model: DualEncoder, config: DualEncoderConfig, tower: str, int8: bool, merging: list[float]
    ) -> tuple[Candidate, Scores | None]:
        config = _with_choice(config, tower, int8, merging)
        encoder = as_used(Pretrained(model, self._tokenizer), config, self._original)
        embedder = RememberingEmbedder(encoder)
        computed = tokens_computed(getattr(config, tower).transformer, _tokens(config, tower))
        speedup = self._stopwatch.speedup(encoder, tower)
        scores = None
        with console.silenced():
            cosine = self._cosine(embedder, tower)
            candidate = Candidate(tower, int8, merging, round(computed, 3), round(speedup, 2), round(cosine, 5))
            if tower == "image":
                both = _Towers(embedder, self._texts)
                scores = self._score(both)
                candidate.score = scores.values[scores.headline]
                candidate.drift = drift(probe(self._teacher), probe(both), "")["value"]
        console.note(
            f"The {tower} tower, {describe(asdict(candidate))}: {speedup:.2f} times as fast, cosine {cosine:.3f}."
        )
        return candidate, scores

    def _score(self, model: Embedder) -> Scores:
        if self._val.has_captions or len(self._val.classes) > 1:
            return score_matching(
                model, self._val, self._templates, fitted=Fitted(self._original.head, self._original.hubs)
            )
        return score_agreement(model, self._teacher, self._val)

    def _cosine(self, model: Embedder, tower: str) -> float:
        means = []
        for items in filter(None, self._inputs[tower]):
            ours, theirs = (
                embedder.embed_images(items) if tower == "image" else embedder.embed_texts(items)
                for embedder in (model, self._teacher)
            )
            means.append(float((ours * theirs).sum(1).mean()))
        return min(means)


def with_candidates(config: DualEncoderConfig, candidates: Iterable[dict[str, Any]]) -> DualEncoderConfig:
    """With those that are chosen."""
    for candidate in candidates:
        if candidate["chosen"]:
            config = _with_choice(config, candidate["tower"], candidate["int8"], candidate["merging"])
    return config


def describe(candidate: dict[str, Any]) -> str:
    precision = "in int8" if candidate["int8"] else "in floats"
    return precision if candidate["tokens"] == 1 else f"{precision} with {candidate['tokens']:.0%} of its tokens"


def _with_choice(config: DualEncoderConfig, tower: str, int8: bool, merging: list[float]) -> DualEncoderConfig:
    blocks = list(config.int8_blocks)
    blocks[TOWERS.index(tower)] = len(merging) if int8 else 0
    return config.with_merging(tower, merging).model_copy(update={"int8_blocks": tuple(blocks)})


def _tokens(config: DualEncoderConfig, tower: str) -> int:
    return config.image.tokens if tower == "image" else config.text.positions


def _spread(texts: Sequence[str]) -> Sequence[str]:
    return texts[:: max(1, len(texts) // _VALIDATED_TEXTS)][:_VALIDATED_TEXTS]


def _is_worse(before: Scores | None, after: Scores | None) -> bool:
    """By the probability of the right answers, which is far steadier than their count on a few images."""
    if before is None or after is None or before.choices is None or after.choices is None:
        return False
    scale = best_softmax_scale(*before.choices)

    def probability(choices: Choices) -> float:
        probabilities = label_scores(choices.images, choices.texts, scale)
        return float(probabilities[tuple(choices.links.T)].sum() / len(choices.images))

    return probability(before.choices) - probability(after.choices) > _FREE_PROBABILITY
