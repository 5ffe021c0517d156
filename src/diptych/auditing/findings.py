"""All that an audit has found, and the rows that its cleaned table leaves out."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from diptych.auditing.quality import Quality
from diptych.auditing.suspects import Suspect
from diptych.data.dataset import Dataset, Sample
from diptych.data.media.images import ImageRef

# From these scores on, a training row is left out of the cleaned table.
SURE_OF_LABEL = 0.99
SURE_OF_CAPTION = 0.5
_HELD_OUT = ("val", "test")
_ORDER = {"": 0, "train": 0, "val": 1, "test": 2}


@dataclass(frozen=True)
class Leak:
    image: ImageRef
    other: ImageRef
    split: str  # of the other


@dataclass(frozen=True)
class Findings:
    """Images are known by their places in `dataset.images`."""

    dataset: Dataset
    groups: list[list[int]]  # of near duplicates, the best first; every image is in one
    originals: list[int]  # that each image is a copy of, or itself
    qualities: list[Quality]
    problems: list[str]  # of each image
    labels: list[Suspect]
    captions: list[Suspect]
    outliers: list[Suspect]
    not_checked: dict[str, str]  # with the reason

    @cached_property
    def rows_by_group(self) -> list[list[Sample]]:
        """The best copy's rows first."""
        rows = defaultdict(list)
        for sample in self.dataset.samples:
            rows[self.dataset.places[sample.key]].append(sample)
        return [[sample for place in group for sample in rows[place]] for group in self.groups]

    @cached_property
    def duplicates(self) -> list[list[ImageRef]]:
        """Files, of which several may have the same content."""
        groups = ({(row.image.image, row.key): row.image for row in rows} for rows in self.rows_by_group)
        return sorted((list(files.values()) for files in groups if len(files) > 1), key=len, reverse=True)

    @cached_property
    def leaks(self) -> list[Leak]:
        leaks = {(row.image.image, row.key): Leak(row.image, held.image, held.split) for row, held in self._leaking}
        return list(leaks.values())

    @cached_property
    def reasons(self) -> dict[int, str]:
        """Why a row is left out, by its identity. Held-out rows all stay, so that scores remain comparable."""
        doubted_labels = {
            (suspect.place, suspect.text) for suspect in self.labels if suspect.text and suspect.score >= SURE_OF_LABEL
        }
        doubted_captions = {
            (suspect.place, suspect.text) for suspect in self.captions if suspect.score >= SURE_OF_CAPTION
        }
        leaking = {id(row): held for row, held in self._leaking}
        reasons = {}
        for rows in self.rows_by_group:
            kept: dict[tuple[object, ...], Sample] = {}
            for row in rows:
                place = self.dataset.places[row.key]
                copy_of = self.originals[place]
                # Other columns may hold its text, as a question's do. A copy's may just number it.
                is_said = bool(row.caption or row.label) and row.image.image != self.dataset.images[copy_of].image
                content = copy_of, row.caption, row.label, "" if is_said else repr(row.cells)
                if row.split in _HELD_OUT:
                    continue
                if (held := leaking.get(id(row))) is not None:
                    reasons[id(row)] = f"a leak into the {held.split} split, with {held.image.name}"
                elif self.problems[place] == "blank":
                    reasons[id(row)] = "blank"
                elif (place, row.label) in doubted_labels:
                    reasons[id(row)] = "the label is very likely wrong"
                elif (place, row.caption) in doubted_captions:
                    reasons[id(row)] = "the caption does not fit"
                elif (first := kept.setdefault(content, row)) is not row:
                    reasons[id(row)] = f"a duplicate of {first.image.name}"
                else:
                    kept.setdefault((copy_of, row.caption, row.label, ""), row)
        return reasons

    @cached_property
    def _leaking(self) -> list[tuple[Sample, Sample]]:
        """Each row with a duplicate, or a row of its --group, that is in a later split."""
        relatives = defaultdict(list)
        for sample in self.dataset.samples:
            if sample.group:
                relatives[sample.group].append(sample)
        pairs: dict[int, tuple[Sample, Sample]] = {}
        for rows in (*self.rows_by_group, *relatives.values()) if self.dataset.splits else ():
            last = max(rows, key=lambda row: _ORDER[row.split])
            for row in rows:
                if _ORDER[row.split] < _ORDER[last.split]:
                    pairs.setdefault(id(row), (row, last))
        return list(pairs.values())
