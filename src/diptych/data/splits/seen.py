"""What a model has seen, as hashes and sketches, and which rows of a dataset are among it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from diptych.data.arrays import reading_arrays
from diptych.data.dataset import Sample
from diptych.data.media.sketches import SKETCH_BYTES, Sketches, stacked
from diptych.data.splits.groups import Rows, sketches_of
from diptych.data.splits.near_copies import group_copies
from diptych.data.tables.columns import fold
from diptych.data.text.corpus import Example
from diptych.files import digest, staged

FORMAT_VERSION = 1
SEEN_FILE = "seen.npz"
_CAPTION = "caption "  # marks a text that came with an image; texts themselves are hashed without spaces
_LARGEST_RECORD = 1 << 34  # bytes, unpacked: over 50 million images

Hashes = NDArray[np.int64]


@dataclass(frozen=True)
class Traces:
    """Of some rows. A group is known by its value and by the `column` that --group named."""

    hashes: Hashes = field(default_factory=lambda: np.zeros(0, np.int64))  # of images, groups and a corpus's texts
    sketches: Sketches = field(default_factory=lambda: stacked([]))

    @classmethod
    def of(cls, rows: Rows, column: str | None) -> "Traces":
        marks = {mark for row in rows for mark in (*_marks(row, column), *_texts(row))}
        marks |= {_CAPTION + text for row in rows if row.sketch for text in _texts(row)}
        return cls(np.sort(_hashed(marks)), stacked(sorted(set(sketches_of(rows).values()))))

    def __or__(self, other: "Traces") -> "Traces":
        sketches = {bytes(sketch) for traces in (self, other) for sketch in traces.sketches}
        return Traces(np.union1d(self.hashes, other.hashes), stacked(sorted(sketches)))

    def find(self, rows: Rows, column: str | None) -> set[str]:
        """The keys of the rows that are among these: themselves, by their group or by their texts."""
        marks = list({(row.key, mark) for row in rows for mark in _marks(row, column)})
        is_known = np.isin(_hashed(mark for _, mark in marks), self.hashes)
        return {key for (key, _), known in zip(marks, is_known, strict=True) if known} | self._captioned(rows)

    def count_texts(self, rows: Rows) -> tuple[int, int]:
        """How many of a corpus's distinct texts are among these, and how many it has."""
        is_known = np.isin(_hashed({text for row in rows for text in _texts(row)}), self.hashes)
        return int(is_known.sum()), len(is_known)

    def _captioned(self, rows: Rows) -> set[str]:
        """Images of a corpus whose captions were mostly read. One that several images share recurs by nature."""
        pairs = list({(row.key, text) for row in rows for text in _texts(row)})
        owners = Counter(text for _, text in pairs)
        totals = Counter(key for key, _ in pairs)
        is_known = np.isin(_hashed(text for _, text in pairs), self.hashes)
        is_known &= ~np.isin(_hashed(_CAPTION + text for _, text in pairs), self.hashes)
        known = Counter(key for key, text in compress(pairs, is_known) if owners[text] == 1)
        return {key for key, count in known.items() if 2 * count > totals[key]}


@dataclass(frozen=True)
class Exposure:
    """Of some rows, by key."""

    trained: set[str]
    validated: set[str]  # and not trained on
    doubtful: set[str]  # neither, but in a large crowd of look-alikes
    copies: dict[str, int]  # a number that near copies share


@dataclass(frozen=True)
class Seen:
    """By a model and by all that it was made from. A published model's pre-training is unknown, and no part of it."""

    trained: Traces = field(default_factory=Traces)
    validated: Traces = field(default_factory=Traces)  # what chose a checkpoint, a weight or a scale
    is_complete: bool = True
    column: str = ""  # that --group last named

    def __or__(self, other: "Seen") -> "Seen":
        is_complete = self.is_complete and other.is_complete
        return Seen(
            self.trained | other.trained, self.validated | other.validated, is_complete, other.column or self.column
        )

    def find(self, rows: Rows, column: str | None) -> Exposure:
        # All are grouped at once, since it takes many images to tell a crowd of look-alikes from copies.
        sketches = sketches_of(rows)
        parts = [stacked(list(sketches.values())), self.trained.sketches, self.validated.sketches]
        copies = group_copies(np.concatenate(parts))
        row_groups, *known = np.split(copies.groups, np.cumsum([len(part) for part in parts[:2]]))
        trained, validated = (
            traces.find(rows, column) | set(compress(sketches, np.isin(row_groups, groups)))
            for traces, groups in zip((self.trained, self.validated), known, strict=True)
        )
        doubtful = set(compress(sketches, copies.is_doubtful)) if copies.is_doubtful[len(row_groups) :].any() else set()
        numbers = dict(zip(sketches, row_groups.tolist(), strict=True))
        return Exposure(trained, validated - trained, doubtful - trained - validated, numbers)

    def write(self, folder: Path) -> None:
        with staged(folder / SEEN_FILE) as draft:
            np.savez_compressed(
                draft,
                format_version=FORMAT_VERSION,
                is_complete=self.is_complete,
                column=self.column,
                trained_hashes=self.trained.hashes,
                trained_sketches=self.trained.sketches,
                validated_hashes=self.validated.hashes,
                validated_sketches=self.validated.sketches,
            )

    @classmethod
    def read(cls, folder: Path) -> "Seen":
        """A folder without a record may have seen anything."""
        if not (path := folder / SEEN_FILE).exists():
            return cls(is_complete=False)
        with reading_arrays(path, FORMAT_VERSION, _LARGEST_RECORD, "Without it, the model has no record.") as stored:
            trained, validated = (
                Traces(stored[f"{kind}_hashes"], stored[f"{kind}_sketches"].reshape(-1, SKETCH_BYTES))
                for kind in ("trained", "validated")
            )
            return cls(trained, validated, bool(stored["is_complete"]), str(stored["column"]))


def _marks(row: Sample | Example, column: str | None) -> Sequence[str]:
    content = _plain(row.read) if isinstance(row, Example) and isinstance(row.read, str) else row.key
    group = f"#{fold(column)}={row.group}" if column and row.group else ""
    return [mark for mark in (content, row.origin, group) if mark]


def _texts(row: Sample | Example) -> Sequence[str]:
    return list(map(_plain, row.texts.values())) if isinstance(row, Example) else []


def _plain(text: str) -> str:
    return text.casefold().replace(" ", "")


def _hashed(marks: Iterable[str]) -> Hashes:
    return np.fromiter((int(digest(mark)[:15], 16) for mark in marks), np.int64)
