"""Counting a source's samples as they pass, in 24 bytes for each."""

import itertools
from array import array
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from diptych.data.dataset import Sample

NAMES_LISTED = 100
_NAMES_REMEMBERED = 20_000


class Census:
    def __init__(self, unseen: Collection[str]) -> None:
        """`unseen` are the keys of pictures that should not be trained on."""
        self._unseen = unseen
        self._pictures, self._texts, self._names = array("q"), array("q"), array("q")
        self._words: Counter[int] = Counter()
        self._labels: Counter[str] = Counter()
        self._splits: Counter[str] = Counter()
        self._groups: set[int] = set()
        self._first_names: dict[str, str] = {}
        self._copies: dict[str, str] = {}
        self.leaks: dict[str, str] = {}  # a name for each key

    def add(self, sample: Sample) -> None:
        picture = sample.picture
        self._pictures.append(hash(picture.key))
        self._names.append(hash(("" if sample.origin else picture.name, picture.key)))
        # The lowest bit tells a caption from a label.
        self._texts.append(hash(sample.caption) | 1 if sample.caption else hash(sample.label) & ~1)
        if sample.caption:
            self._words[len(sample.caption.split())] += 1
        self._labels[sample.label] += 1
        self._splits[sample.split] += 1
        if sample.group:
            self._groups.add(hash(sample.group))
        if sample.is_among(self._unseen) and sample.split in ("", "train"):
            self.leaks.setdefault(picture.key, picture.source)
        if sample.origin:
            return  # `pack` writes a picture once for each of its captions.
        if len(self._first_names) < _NAMES_REMEMBERED:
            self._first_names.setdefault(picture.key, picture.name)
        if len(self._copies) < NAMES_LISTED and self._first_names.get(picture.key, picture.name) != picture.name:
            self._copies[picture.name] = self._first_names[picture.key]

    @property
    def groups(self) -> int:
        return len(self._groups)

    def result(self) -> dict[str, Any]:
        pictures, texts, names = (np.frombuffer(one, np.int64) for one in (self._pictures, self._texts, self._names))
        pairs = np.unique(np.stack([texts, pictures], axis=1), axis=0)
        owners = np.unique(pairs[pairs[:, 0] & 1 == 1, 0], return_counts=True)[1]
        images = len(np.unique(pictures))
        result: dict[str, Any] = {
            "samples": len(pictures),
            "images": images,
            "duplicate_images": len(np.unique(names)) - images,
            "copies": [{"source": source, "same_as": first} for source, first in self._copies.items()],
            "duplicate_rows": len(pictures) - len(pairs),
            "captions": len(owners),
            "shared_captions": int((owners > 1).sum()),
            "labels": {label: count for label, count in self._labels.most_common() if label},
            "splits": {split: count for split, count in self._splits.most_common() if split},
        }
        if self._words:
            lengths = sorted(self._words)
            totals = list(itertools.accumulate(self._words[length] for length in lengths))
            middle = np.searchsorted(totals, [(totals[-1] - 1) // 2, totals[-1] // 2], side="right")
            median = (lengths[middle[0]] + lengths[middle[1]]) / 2
            result["caption_words"] = {"min": lengths[0], "median": median, "max": lengths[-1]}
        return result
