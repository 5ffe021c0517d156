"""The rows of a scored split that a verdict may rest on."""

from dataclasses import dataclass
from typing import Generic

import numpy as np

from diptych.data.splits.groups import Part, rows_of, units_of, with_keys
from diptych.data.splits.holdout import FEWEST_TO_JUDGE, FEWEST_UNITS_TO_JUDGE
from diptych.data.splits.seen import Exposure
from diptych.data.text.corpus import Corpus
from diptych.metrics.ranks import Indices


@dataclass(frozen=True)
class Unseen(Generic[Part]):
    """Counts are of images, or of sentences."""

    part: Part | None  # the split itself if nothing of it was seen; None if too little is left to score
    units: Indices  # the bootstrap's resampling unit of each entry of the part's tallies
    count: int
    trained: int
    validated: int
    caveat: str  # why some of the rest may have been seen all the same

    @classmethod
    def of(cls, whole: Part, exposure: Exposure, is_complete: bool) -> "Unseen[Part]":
        """The unseen rows are scored as a split of their own: among memorised rivals, a new row is easier to rank."""
        keys = {row.key for row in rows_of(whole)}
        trained = keys & exposure.trained
        validated = keys & exposure.validated
        left = keys - trained - validated
        part = whole if left == keys else with_keys(whole, left, f"the unseen part of {whole.name}")
        names = units_of(rows_of(part), exposure.copies)
        # An image has one entry in a tally, and a sentence has one for each of its rows.
        is_text = isinstance(whole, Corpus) and not whole.has_images
        entries = [names[row.key] for row in rows_of(part)] if is_text else list(names.values())
        units = np.unique(np.array(entries, object), return_inverse=True)[1]
        is_scored = part is whole or _suffice(len(left), units)
        caveats = [] if is_complete else ["An earlier model may have seen some of it."]
        if doubtful := len(left & exposure.doubtful):
            caveats.append(describe_doubt(doubtful, "it"))
        return cls(part if is_scored else None, units, len(left), len(trained), len(validated), " ".join(caveats))

    @property
    def groups(self) -> int:
        return len(np.unique(self.units))

    @property
    def suffices(self) -> bool:
        return _suffice(self.count, self.units)


def describe_doubt(count: int, name: str) -> str:
    return f"In {name}, {count:,} images look much like training images. If they are copies, give them a --group."


def _suffice(count: int, units: Indices) -> bool:
    return count >= FEWEST_TO_JUDGE and len(np.unique(units)) >= FEWEST_UNITS_TO_JUDGE
