"""Scores of what a model writes for a dataset's rows, with their images and without."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from diptych.data.dataset import Dataset, Sample
from diptych.data.questions.answers import free_name, vqa_name
from diptych.data.text.corpus import Corpus
from diptych.distributed import current_world
from diptych.evaluation.captions import score_captions
from diptych.evaluation.scores import Answered, Scores, scores_of, tally_hits
from diptych.methods.vlm.data import WHICH_CLASS, choices_of, kind_of, reply_of
from diptych.methods.vlm.prompts import classes_to_offer, has_long_answers, turns_of
from diptych.metrics.bootstrap import Tally
from diptych.metrics.words import words_of
from diptych.models.decoding_options import DecodingOptions
from diptych.shared.vlm.config import Prompts
from diptych.shared.vlm.inference import BE_BRIEF, VlmInference, object_in

_LEAST_ROOM = 48  # tokens of a reply
Answer = tuple[str, float]  # with its probability


@dataclass(frozen=True)
class Scorer:
    model: VlmInference
    fitting: Prompts  # for what the model was not trained on
    decoding: DecodingOptions  # of captions

    @property
    def _asks_each_field(self) -> bool:
        return self.model.instruction is None and not set(self.fitting.fields) <= set(self.model.config.prompts.fields)

    def score_also_blind(self, dataset: Dataset) -> Scores:
        scores = self.score(dataset)
        blind = self.score(dataset, sees=False)
        names = {f"{name}_without_images": name for name in ("accuracy", "word_f1", "cider") if name in blind.values}
        return replace(
            scores,
            values=scores.values | {new: blind.values[name] for new, name in names.items()},
            tallies=scores.tallies | {new: blind.tallies[name] for new, name in names.items()},
            row_hits={**scores.row_hits, **{new: blind.row_hits[n] for new, n in names.items() if n in blind.row_hits}},
        )

    def loss(self, dataset: Dataset) -> float:
        """The mean over the tokens of the true replies."""
        model = self.model

        def sums(rows: Sequence[Sample]) -> list[tuple[float, int]]:
            asked = (model.template.prompt(turns_of(model, row, self.fitting)) for row in rows)
            prompts = list(map(model.with_reply, asked, map(reply_of, rows)))
            return [(-float(model.log_probs(prompts).sum()), sum(len(prompt.reply) for prompt in prompts))]

        total, tokens = np.sum(current_world().divide(sums, dataset.samples), axis=0)
        return round(float(total / tokens), 4)

    def score(self, dataset: Dataset, sees: bool = True) -> Scores:
        captioned = dataset.where(lambda row: kind_of(row) == "caption")
        is_mixed = len(captioned.samples) < len(dataset.samples)
        scores = self._answer_scores(dataset, sees) if is_mixed else Scores({}, {})
        if not captioned.samples:
            return scores
        captions = self._caption_scores(captioned, sees)
        places = [dataset.places[image.key] for image in captioned.images]
        tallies = {name: _spread(tally, places, len(dataset.images)) for name, tally in captions.tallies.items()}
        values = captions.values | scores.values
        return replace(scores, values=values, tallies=tallies | scores.tallies, captions=captions.captions)

    def _caption_scores(self, pairs: Dataset, sees: bool) -> Scores:
        decoding = self.decoding.with_defaults(max_length=max(self._room(pairs.samples), self.decoding.min_length))

        def write(rows: Sequence[Sample]) -> list[str]:
            return self.model.described([turns_of(self.model, row, self.fitting, sees) for row in rows], decoding)

        firsts = pairs.first_rows
        captions = current_world().divide(write, firsts) if sees else write(firsts[:1]) * len(firsts)
        return score_captions(captions, Corpus.of_pairs(pairs, ""))

    def _answer_scores(self, dataset: Dataset, sees: bool) -> Scores:
        places = np.array([place for place, row in enumerate(dataset.samples) if kind_of(row) != "caption"])
        rows = [dataset.samples[place] for place in places]
        room = max(self._room(rows), self.model.config.longest_reply)
        if self.model.config.prompts.question is None and (classes := classes_to_offer(dataset)):
            rows = [_with_choices(row, classes) if row.caption == WHICH_CLASS else row for row in rows]
        answers = current_world().divide(lambda own: self._answers(own, room, sees), rows)
        is_long = has_long_answers(rows)
        marks = [self._marks(row, text, is_long) for row, (text, _) in zip(rows, answers, strict=True)]
        owners = np.array([dataset.places[row.key] for row in rows])
        tallies = {}
        row_hits = {}
        for name in marks[0]:
            hits = np.array([own[name] for own in marks])
            tallies[name] = tally_hits(hits, owners, len(dataset.images))
            row_hits[name] = np.full(len(dataset.samples), np.nan)
            row_hits[name][places] = hits
        answered = [
            Answered(row.image, row.caption, text, chance, reply_of(row), own["word_f1" if is_long else "accuracy"])
            for row, (text, chance), own in zip(rows, answers, marks, strict=True)
        ]
        counts = {"rows": len(rows), "images": len(dataset.images)}
        return scores_of(tallies, counts, answers=answered, row_hits=row_hits)

    def _answers(self, rows: Sequence[Sample], room: int, sees: bool) -> list[Answer]:
        model = self.model
        if self._asks_each_field:
            return self._field_by_field(rows, room, sees)
        turns = [turns_of(model, row, self.fitting, sees) for row in rows]
        free = iter(model.answered([own for own, row in zip(turns, rows, strict=True) if not choices_of(row)], room))
        closed = [(own, choices) for own, choices in zip(turns, map(choices_of, rows), strict=True) if choices]
        chances = iter(model.choose(*zip(*closed, strict=True)) if closed else ())
        return [
            max(zip(choices, next(chances), strict=True), key=lambda pair: pair[1]) if choices else next(free)
            for choices in map(choices_of, rows)
        ]

    def _field_by_field(self, rows: Sequence[Sample], room: int, sees: bool) -> list[Answer]:
        """A small model writes no JSON untuned, so it is asked for each field."""
        model = self.model
        fields = self.fitting.fields
        turns = [
            model.question_turns(
                model.stills(row.image) if sees else [], f"{row.caption} What is the {field}?", (), BE_BRIEF
            )
            for row in rows
            for field in fields
        ]
        answers = model.answered(turns, room)
        joined = []
        for start in range(0, len(answers), len(fields)):
            texts, chances = zip(*answers[start : start + len(fields)], strict=True)
            joined.append((json.dumps(dict(zip(fields, texts, strict=True))), float(np.prod(chances))))
        return joined

    def _marks(self, row: Sample, text: str, is_long: bool) -> dict[str, float]:
        """What a reply earns, from 0 to 1, by each score."""
        truth = reply_of(row)
        if kind_of(row) == "fields":
            given = object_in(text, self.fitting.fields)
            right = {
                f"{field}/accuracy": float(given is not None and _field_name(given[field]) == _field_name(value))
                for field, value in json.loads(truth).items()
            }
            validity = {} if self._asks_each_field else {"valid_json": float(given is not None)}
            return {"accuracy": float(np.mean(list(right.values())))} | validity | right
        if choices_of(row):
            accuracy = float(text == truth)
        else:
            name = vqa_name if row.details.layout == "vqa" else free_name
            earned = (score for answer, score in row.details.answers if name(answer) == name(text))
            accuracy = max(earned, default=0.0)
        return {"accuracy": accuracy} | ({"word_f1": _word_f1(text, truth)} if is_long else {})

    def _room(self, rows: Sequence[Sample]) -> int:
        longest = max(map(reply_of, rows), key=len)
        return max(_LEAST_ROOM, 3 * len(self.model.template.reply_ids(longest)) // 2)


def _with_choices(row: Sample, choices: Sequence[str]) -> Sample:
    return replace(row, details=replace(row.details, choices=tuple((choice,) for choice in choices)))


def _field_name(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return sorted(free_name(str(item)) for item in values if item not in (None, ""))


def _word_f1(text: str, truth: str) -> float:
    given = Counter(words_of(text))
    wanted = Counter(words_of(truth))
    return 2 * (given & wanted).total() / max(1, given.total() + wanted.total())


def _spread(tally: Tally, places: Sequence[int], images: int) -> Tally:
    """Over all of a dataset's images, of which only those at `places` have captions."""
    hits, queries = np.zeros((2, len(tally.hits), images))
    hits[:, places] = tally.hits
    queries[:, places] = tally.queries
    return replace(tally, hits=hits, queries=queries)
