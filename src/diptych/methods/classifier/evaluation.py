"""Scoring a classifier against its encoder's zero-shot labels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from diptych.data.dataset import Dataset
from diptych.data.splits.seen import Seen
from diptych.evaluation.labels import Kind, score_labels, with_trust
from diptych.evaluation.matching import Fitted, score_matching
from diptych.evaluation.scores import Embedder, Scores
from diptych.evaluation.unseen import Unseen
from diptych.evaluation.verdict import Change, judge
from diptych.metrics.ranks import Embeddings
from diptych.models.class_head import ClassHead
from diptych.models.encoder import Encoder
from diptych.models.labelling import embed_classes
from diptych.models.tagging import NOUNS, tag_scores
from diptych.training.evaluator import Evaluator
from diptych.training.splits import DatasetSplits

_SUREST = 1e-9


class ZeroShot:
    """What `classify` makes of the same classes without training."""

    def __init__(
        self, encoder: Encoder, texts: Embedder, classes: Sequence[str], templates: Sequence[str], is_multi_label: bool
    ) -> None:
        self.classes = classes
        self.names = embed_classes(texts.embed_texts, classes, templates)
        self._nouns = embed_classes(texts.embed_texts, NOUNS, templates) if is_multi_label else None
        self._scale = encoder.label_scale

    def score(self, dataset: Dataset, images: Embeddings) -> Scores:
        if (nouns := self._nouns) is None:
            return score_labels(dataset, self.classes, lambda rows: images[rows] @ self.names.T, "softmax", self._scale)

        def logits(rows: np.ndarray) -> NDArray[np.float64]:
            scores = tag_scores(images[rows], self.names, nouns).clip(_SUREST, 1 - _SUREST)
            return np.asarray(np.log(scores / (1 - scores)))

        return score_labels(dataset, self.classes, logits, "sigmoid")


class ClassifierEvaluator(Evaluator[Dataset]):
    """For splits that are held out. A watched one may have other classes, and is then scored by their names."""

    def __init__(
        self,
        splits: DatasetSplits,
        zero_shot: ZeroShot,
        base: Embedder,
        model: Embedder,
        head: ClassHead,
        templates: Sequence[str],
    ) -> None:
        super().__init__(splits)
        self._zero_shot = zero_shot
        self._base = base
        self._model = model
        self._fitted = Fitted(head)
        self._templates = templates

    def score(self, part: Dataset) -> Scores:
        return score_matching(self._model, part, self._templates, fitted=self._fitted)

    def score_baseline(self, part: Dataset) -> Scores:
        if self._fitted.head_for(part) is None:
            return score_matching(self._base, part, self._templates)
        return self._zero_shot.score(part, self._base.embed_images(part.images))


def cross_validated_change(
    whole: Dataset,
    is_held_out: Sequence[bool],
    before: Callable[[Dataset], Scores],
    predicted: tuple[NDArray[np.float32], NDArray[np.bool_]],
    head: ClassHead,
    inherited: Seen,
    group: str | None,
) -> Change:
    """`predicted` has each image's logits and whether it is unfamiliar, from a fit that has not seen it."""
    logits, is_unfamiliar = predicted
    kind: Kind = "sigmoid" if head.is_multi_label else "softmax"

    def pair(part: Dataset) -> tuple[Scores, Scores]:
        places = np.array([whole.places[image.key] for image in part.images])
        after = score_labels(part, head.labels, lambda rows: logits[places[rows]], kind)
        return before(part), with_trust(after, is_unfamiliar[places])

    held = replace(whole.where(lambda sample: is_held_out[whole.places[sample.key]]), name=whole.name)
    unseen = Unseen.of(held, inherited.find(held.samples, group), inherited.is_complete)
    scores = pair(held)
    if unseen.part is None:
        return judge(whole.name, scores, unseen, None)
    return judge(whole.name, scores, unseen, scores if unseen.part is held else pair(unseen.part))
