"""Scores of answers, choices and labels, and the baseline that always gives the commonest one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from diptych.data.dataset import Dataset, Sample
from diptych.data.details import Task, Text
from diptych.evaluation.scores import Answered, Scores, scores_of, tally_hits
from diptych.metrics.auroc import Auroc
from diptych.metrics.ranks import Embeddings

_MOST_CLASSES_FOR_AUROC = 20
Shown = Callable[[Text], str]  # A store's texts are tokens.


@dataclass(frozen=True)
class Prediction:
    best: list[tuple[str, float]]  # answers with their confidence
    chances: Embeddings = field(default_factory=lambda: np.zeros(0, np.float32))  # of every label or choice
    rationales: dict[int, Embeddings] = field(default_factory=dict)  # their chances after each choice that was tried

    @property
    def choice(self) -> int:
        return int(self.chances.argmax())


def truths_of(sample: Sample) -> dict[str, float]:
    """The right answers or the label, each with what it earns."""
    return {sample.label: 1.0} if sample.label else dict(sample.details.answers)


def answer_totals(samples: Sequence[Sample]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for sample in samples:
        totals.update(truths_of(sample))
    del totals[""]
    return totals


def count_unseen(samples: Sequence[Sample], answers: Sequence[str]) -> int:
    """Rows that none of `answers` is right for."""
    known = set(answers)
    return sum(not known & truths_of(sample).keys() for sample in samples)


def commonest(
    task: Task, trained_on: Sequence[Sample], samples: Sequence[Sample], answers: Sequence[str], shown: Shown
) -> list[Prediction]:
    """For choices, the commonest place."""
    if task != "choice":
        totals = answer_totals(trained_on)
        chances = np.array([totals[name] / len(trained_on) for name in answers], np.float32)
        return [Prediction([(answers[int(chances.argmax())], float(chances.max()))], chances)] * len(samples)
    places = [Counter(getattr(one.details, kind) for one in trained_on) for kind in ("choice", "rationale")]

    def guess(sample: Sample) -> Prediction:
        details = sample.details
        choices, rationales = (
            np.array([counts[place] / len(trained_on) for place in range(len(texts))], np.float32)
            for counts, texts in zip(places, (details.choices, details.rationales), strict=True)
        )
        best = [(shown(details.choices[int(choices.argmax())]), float(choices.max()))]
        return Prediction(best, choices, {details.choice or 0: rationales})

    return list(map(guess, samples))


def score_answers(
    task: Task, dataset: Dataset, predictions: Sequence[Prediction], answers: Sequence[str], shown: Shown
) -> Scores:
    """An answer earns its soft score. One that is not among the model's `answers` can earn nothing."""
    samples, place = dataset.samples, dataset.places
    owners, pairs = (
        np.array([place[sample.image.key] for sample in samples]),
        list(zip(samples, predictions, strict=True)),
    )
    counts = {"rows": len(samples), "images": len(place)}
    if task == "choice":
        hits = np.array([one.choice == sample.details.choice for sample, one in pairs], float)
        truths = [shown(sample.details.choices[sample.details.choice or 0]) for sample in samples]
    else:
        hits = np.array([truths_of(sample).get(one.best[0][0], 0.0) for sample, one in pairs])
        truths = [next(iter(truths_of(sample))) for sample in samples]
        counts["unseen_answers"] = count_unseen(samples, answers)
    tallies = {"accuracy": tally_hits(hits, owners, len(place))}
    if explained := [row for row, sample in enumerate(samples) if sample.details.rationales]:
        details = [(samples[row].details, predictions[row]) for row in explained]
        reasons = np.array([one.rationales[own.choice or 0].argmax() == own.rationale for own, one in details])
        tallies["rationale_accuracy"] = tally_hits(reasons, owners[explained], len(place))
        tallies["joint_accuracy"] = tally_hits(reasons * hits[explained], owners[explained], len(place))
    labels = (
        np.array([answers.index(one) if one in answers else -1 for one in truths]) if task == "classify" else owners[:0]
    )
    if len(answers) <= _MOST_CLASSES_FOR_AUROC and len(np.unique(labels[labels >= 0])) > 1:
        tallies["auroc"] = Auroc.of(np.stack([one.chances for one in predictions]), labels, owners)
    answered = [
        Answered(sample.image, shown(sample.details.text or (sample.caption,)), *one.best[0], truth, float(hit))
        for (sample, one), truth, hit in zip(pairs, truths, hits, strict=True)
    ]
    return scores_of(tallies, counts, answers=answered, predictions=list(map(_row, samples, answered)))


def _row(sample: Sample, one: Answered) -> dict[str, object]:
    named = {"id": sample.details.id} if sample.details.id else {}
    said = {"answer": one.answer, "confidence": round(one.confidence, 4), "truth": one.truth, "score": one.score}
    return {**named, "image": one.image.source, "text": one.text, **said}
