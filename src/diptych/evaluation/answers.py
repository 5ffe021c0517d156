"""Scores of answers, choices and labels, and the baseline that always gives the commonest one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from diptych.data.dataset import Dataset, Sample
from diptych.data.details import Task, Text
from diptych.evaluation.scores import Answered, Labelled, Scores, scores_of, tally_hits
from diptych.metrics.auroc import Auroc
from diptych.metrics.ranks import Embeddings, Indices

_MOST_CLASSES_FOR_AUROC = 20
Shown = Callable[[Text], str]  # A store's texts are tokens.


@dataclass(frozen=True)
class Prediction:
    best: list[tuple[str, float]]  # answers with their confidence
    chances: Embeddings = field(default_factory=lambda: np.zeros(0, np.float32))  # probability of each label or choice
    rationales: dict[int, Embeddings] = field(default_factory=dict)  # their probabilities after each choice tried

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
    """The baseline's predictions. For multiple choice, it picks the commonest position."""
    if task != "choice":
        totals = answer_totals(trained_on)
        frequencies = np.array([totals[name] / len(trained_on) for name in answers], np.float32)
        best = (answers[int(frequencies.argmax())], float(frequencies.max()))
        return [Prediction([best], frequencies)] * len(samples)
    choice_counts = Counter(sample.details.choice for sample in trained_on)
    rationale_counts = Counter(sample.details.rationale for sample in trained_on)

    def position_frequencies(counts: Counter[int | None], positions: int) -> Embeddings:
        return np.array([counts[position] / len(trained_on) for position in range(positions)], np.float32)

    def guess(sample: Sample) -> Prediction:
        details = sample.details
        choices = position_frequencies(choice_counts, len(details.choices))
        rationales = position_frequencies(rationale_counts, len(details.rationales))
        best = [(shown(details.choices[int(choices.argmax())]), float(choices.max()))]
        return Prediction(best, choices, {details.choice or 0: rationales})

    return list(map(guess, samples))


def score_answers(
    task: Task, dataset: Dataset, predictions: Sequence[Prediction], answers: Sequence[str], shown: Shown
) -> Scores:
    """An answer earns its soft score. One that is not among the model's `answers` can earn nothing."""
    samples = dataset.samples
    place = dataset.places
    owners = np.array([place[sample.image.key] for sample in samples])
    pairs = list(zip(samples, predictions, strict=True))
    counts = {"rows": len(samples), "images": len(place)}
    if task == "choice":
        hits = np.array([prediction.choice == sample.details.choice for sample, prediction in pairs], float)
        truths = [shown(sample.details.choices[sample.details.choice or 0]) for sample in samples]
    else:
        hits = np.array([truths_of(sample).get(prediction.best[0][0], 0.0) for sample, prediction in pairs])
        truths = [next(iter(truths_of(sample))) for sample in samples]
        counts["unseen_answers"] = count_unseen(samples, answers)
    tallies = {"accuracy": tally_hits(hits, owners, len(place))}
    if explained := [row for row, sample in enumerate(samples) if sample.details.rationales]:
        reasons = np.array([_has_right_rationale(*pairs[row]) for row in explained])
        tallies["rationale_accuracy"] = tally_hits(reasons, owners[explained], len(place))
        tallies["joint_accuracy"] = tally_hits(reasons * hits[explained], owners[explained], len(place))
    if task == "classify" and len(answers) <= _MOST_CLASSES_FOR_AUROC:
        labels = np.array([answers.index(truth) if truth in answers else -1 for truth in truths])
        if len(np.unique(labels[labels >= 0])) > 1:
            probabilities = np.stack([prediction.chances for prediction in predictions])
            tallies["auroc"] = Auroc.of(probabilities, labels, owners)
    answered = [
        Answered(sample.image, shown(sample.details.text or (sample.caption,)), *prediction.best[0], truth, float(hit))
        for (sample, prediction), truth, hit in zip(pairs, truths, hits, strict=True)
    ]
    rows = list(map(_row, samples, answered))
    labelled = _labelled(dataset, answered, owners) if task == "classify" else None
    return scores_of(
        tallies, counts, answers=answered, predictions=rows, labelled=labelled, row_hits={"accuracy": hits}
    )


def _labelled(dataset: Dataset, answered: Sequence[Answered], owners: Indices) -> Labelled:
    """Each row counts as an image of its own, since its text decides too."""
    classes = sorted({name for row in answered for name in (row.truth, row.answer)})
    place = {name: number for number, name in enumerate(classes)}
    truths = np.array([(number, place[row.truth]) for number, row in enumerate(answered)])
    predictions = np.array([(number, place[row.answer]) for number, row in enumerate(answered)])
    confidences = np.array([row.confidence for row in answered])
    return Labelled([dataset.images[owner] for owner in owners], classes, truths, predictions, confidences, True)


def _has_right_rationale(sample: Sample, prediction: Prediction) -> bool:
    """Given the right choice."""
    return bool(prediction.rationales[sample.details.choice or 0].argmax() == sample.details.rationale)


def _row(sample: Sample, answered: Answered) -> dict[str, object]:
    named = {"id": sample.details.id} if sample.details.id else {}
    return {
        **named,
        "image": answered.image.source,
        "text": answered.text,
        "answer": answered.answer,
        "confidence": round(answered.confidence, 4),
        "truth": answered.truth,
        "score": answered.score,
    }
