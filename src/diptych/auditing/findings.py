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


@dataclass(frozen=True)
class Leak:
    image: ImageRef  # in training
    other: ImageRef
    split: str  # of the other


@dataclass(frozen=True)
class Findings:
    """Images are known by their places in `dataset.images`."""

    dataset: Dataset
    groups: list[list[int]]  # of near duplicates, the best first; every image is in one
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
        leaks: dict[tuple[str, str], Leak] = {}
        for rows in self.rows_by_group:
            if held := next((row for row in rows if row.split in _HELD_OUT), None):
                trained = (row.image for row in rows if row.split == "train")
                leaks |= {(image.image, image.key): Leak(image, held.image, held.split) for image in trained}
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
        reasons = {}
        for rows in self.rows_by_group:
            held = next((row for row in rows if row.split in _HELD_OUT), None)
            kept: dict[tuple[str, str], Sample] = {}
            for row in rows:
                place = self.dataset.places[row.key]
                if row.split in _HELD_OUT:
                    continue
                if held is not None:
                    reasons[id(row)] = f"also in the {held.split} split, as {held.image.name}"
                elif self.problems[place] == "blank":
                    reasons[id(row)] = "blank"
                elif (place, row.label) in doubted_labels:
                    reasons[id(row)] = "the label is very likely wrong"
                elif (place, row.caption) in doubted_captions:
                    reasons[id(row)] = "the caption does not fit"
                elif (first := kept.setdefault((row.caption, row.label), row)) is not row:
                    reasons[id(row)] = f"a duplicate of {first.image.name}"
        return reasons
