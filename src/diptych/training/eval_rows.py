"""Which rows of its data `eval` scores: the part that is asked for, without what the model has seen."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from diptych import console
from diptych.data.dataset import Dataset, union
from diptych.data.sources.names import Source
from diptych.data.splits.groups import Rows, units_of
from diptych.data.splits.holdout import FEWEST_PER_SIDE, FEWEST_TO_JUDGE, named_split
from diptych.data.splits.seen import Seen
from diptych.data.text.corpus import Corpus
from diptych.engine.run_folder import RunRecord
from diptych.errors import InputError
from diptych.evaluation.breakdown import break_down, check_column
from diptych.evaluation.mistakes import describe_mistakes
from diptych.evaluation.scores import Scores
from diptych.evaluation.unseen import describe_doubt
from diptych.files import digest
from diptych.training.config import EvalOptions
from diptych.training.lineage import Name, inherited_group, record_of, seen_by_all
from diptych.training.splits import LANGUAGES, divide

_OF_THE_SPLIT = ("holdout", "group", "label_level")


@dataclass
class PartChooser:
    options: EvalOptions
    record: RunRecord | None  # of the model's run, if a part of that run's split is asked for
    seen: Seen
    notes: list[str]
    counts: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, models: Sequence[Name], data: Source, options: EvalOptions) -> "PartChooser":
        """The first of the `models` is the one whose split `--part` repeats."""
        record = record_of(models[0]) if options.part not in (None, "all") else None
        if record is not None:
            options = options.with_defaults(**{name: record.resolved.get(name) for name in _OF_THE_SPLIT})
        seen, notes = seen_by_all(models)
        if getattr(options, "stories", None) is None:  # Those are the groups.
            options = options.with_defaults(group=inherited_group(seen, [data], options))
        return cls(options, record, seen, notes)

    def choose(self, whole: Dataset, cap: int | None, has_texts: bool = False, keeps_groups: bool = False) -> Dataset:
        """With `has_texts`, an image also counts as seen by its captions, as it does for a captioner.

        With `keeps_groups`, a group is scored whole or not at all.
        """
        part = self._part(whole)
        # Only the whole source shows which images merely look alike, and which captions recur by nature.
        rows: Rows = Corpus.of_pairs(whole, "").examples if has_texts else whole.samples
        exposure = self.seen.find(rows, self.options.group)
        kinds = part.places.keys() & exposure.trained, part.places.keys() & exposure.validated
        left_out = self._left_out(part, *(_with_relatives(part, keys) if keeps_groups else keys for keys in kinds))
        part = part.where(lambda sample: sample.key not in left_out).capped(cap)
        trained, validated = (len(part.places.keys() & keys) for keys in kinds)
        if trained:
            self.notes.append(f"The model was trained on {trained:,} of these images, which flatters its scores.")
        if validated:
            self.notes.append(f"The model was chosen on {validated:,} of these images, which flatters its scores.")
        if left_out and len(part.images) < FEWEST_TO_JUDGE:
            self.notes.append("So few images are left that the scores say little.")
        if doubtful := len(part.places.keys() & exposure.doubtful):
            self.notes.append(describe_doubt(doubtful, part.name))
        self.counts = {"left_out": len(left_out), "seen": trained + validated}
        if self.options.by == "label" and not any(sample.by for sample in part.samples):  # as in class folders
            part = replace(part, samples=[replace(sample, by=sample.label) for sample in part.samples])
        if self.options.by is not None:
            check_column(part, self.options.by)
        return part

    def described(self, scores: Scores, dataset: Dataset) -> dict[str, Any]:
        """The entries of `eval`'s result. `dataset` has the rows that the scores were tallied on."""
        by = {} if self.options.by is None else {"by": break_down(scores, dataset)}
        return scores.values | describe_mistakes(scores.labelled) | by

    def result(self) -> dict[str, Any]:
        return self.counts | {"notes": self.notes}

    def _left_out(self, part: Dataset, trained: set[str], validated: set[str]) -> set[str]:
        if self.options.part in ("all", "train"):
            return set()
        total = len(part.images)
        if trained and total - len(trained) < FEWEST_PER_SIDE:
            raise InputError(
                f"The model was trained on {'all' if len(trained) == total else 'all but one of the'} {total:,} "
                f"images of {part.name}, or on copies or relatives of them. "
                "Give other data, or --part all to score them anyway."
            )
        # A validation set can still be scored, but its rows are no part of a test.
        validated = (
            validated if self.options.part != "val" and total - len(trained | validated) >= FEWEST_PER_SIDE else set()
        )
        kinds = {"was trained on": trained, "was chosen on": validated}
        if counts := [f"{len(keys):,} that the model {kind}" for kind, keys in kinds.items() if keys]:
            self.notes.append(f"Of {total:,} images, left out {' and '.join(counts)}. --part all scores them too.")
        return trained | validated

    def _part(self, dataset: Dataset) -> Dataset:
        wanted = self.options.part
        record = self.record
        if wanted is None and dataset.splits:
            dataset = named_split(dataset, "test", "val")
            console.note(f"Scoring {dataset.name}. --part chooses another.")
        if wanted is None or wanted == "all":
            return dataset
        if wanted in dataset.splits - {"train"}:
            return named_split(dataset, wanted)
        version = None if record is None else record.resolved["split_version"]
        division = divide([dataset], self.options.holdout, False, version)
        part = {"train": division.sources[0], "val": division.val, "test": division.test or division.val}[wanted]
        if part is None:
            raise InputError(
                f"{dataset.name} has no held-out part: it is too small, or --holdout was 0. Leave --part out."
            )
        languages = json.loads(record.inputs.get(LANGUAGES, "[]")) if record else []
        prints = [part.fingerprint, *(Corpus.of_pairs(part, language).fingerprint for language in languages)]
        if record is not None and not {*prints, *map(digest, prints)} & set(record.inputs.values()):
            console.warn(f"This is not the {wanted} part that the run used.")
        if part.stream is not None:
            console.note(f"Scoring the first {len(part.samples):,} training rows only.")
        return union([part])


def _with_relatives(part: Dataset, keys: set[str]) -> set[str]:
    units = units_of(part.samples, {})
    touched = {units[key] for key in keys}
    return {key for key, unit in units.items() if unit in touched}
