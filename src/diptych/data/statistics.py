"""Counting a source's samples as they pass, in 24 bytes for each, and a sketch for each of its first million files."""

import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from diptych.data.dataset import Sample
from diptych.data.media.images import ImageRef
from diptych.data.media.sketches import stacked
from diptych.data.rows import BLANK_SPLIT
from diptych.data.splits.groups import sketches_of
from diptych.data.splits.near_copies import group_copies

NAMES_LISTED = 100
MOST_COMPARED = 1_000_000  # files
_NAMES_REMEMBERED = 20_000


class DataStatistics:
    def __init__(self, unseen: Sequence[Sample]) -> None:
        """`unseen` are the samples that should not be trained on."""
        self._unseen = {key for sample in unseen for key in (sample.key, sample.origin) if key}
        self._unseen_sketches = list(sketches_of(unseen).values())
        self._files: dict[tuple[str, str], ImageRef] = {}  # by name and key, without their content
        self._trained: set[str] = set()  # their keys, where they are for training
        self.is_partial = False  # whether there were more files than are compared
        self._images = array("q")
        self._texts = array("q")
        self._names = array("q")
        self._words: Counter[int] = Counter()
        self._labels: Counter[str] = Counter()
        self._splits: Counter[str] = Counter()
        self._groups: set[int] = set()
        self._first_names: dict[str, str] = {}
        self._copies: dict[str, str] = {}
        self.leaks: dict[str, str] = {}  # a name for each key

    def add(self, sample: Sample) -> None:
        image = sample.image
        self._images.append(hash(image.key))
        self._names.append(hash(("" if sample.origin else image.name, image.key)))
        # The lowest bit tells a caption from a label.
        self._texts.append(hash(sample.caption) | 1 if sample.caption else hash(sample.label) & ~1)
        if sample.caption:
            self._words[len(sample.caption.split())] += 1
        self._labels[sample.label] += 1
        self._splits[sample.split] += 1
        if sample.group:
            self._groups.add(hash(sample.group))
        if sample.is_among(self._unseen) and sample.split in ("", "train"):
            self.leaks.setdefault(image.key, image.source)
        self._keep_sketch(sample)
        if sample.origin:
            return  # `pack` writes an image once for each of its captions.
        if len(self._first_names) < _NAMES_REMEMBERED:
            self._first_names.setdefault(image.key, image.name)
        if len(self._copies) < NAMES_LISTED and self._first_names.get(image.key, image.name) != image.name:
            self._copies[image.name] = self._first_names[image.key]

    def _keep_sketch(self, sample: Sample) -> None:
        image = sample.image
        file = "" if sample.origin else image.name, image.key
        if len(self._files) >= MOST_COMPARED and file not in self._files:
            self.is_partial = True
        elif image.sketch:
            self._files.setdefault(file, ImageRef(image.name, b"", image.key, image.sketch))
            if self._unseen and sample.split in ("", "train"):
                self._trained.add(image.key)

    def near_duplicates(self) -> list[list[str]]:
        """Groups of files, the largest first. Those in the training data that copy an unseen one join the `leaks`."""
        files = list(self._files.values())
        numbers = group_copies(stacked([*(file.sketch for file in files), *self._unseen_sketches])).groups.tolist()
        unseen = set(numbers[len(files) :])
        groups = defaultdict(list)
        for file, number in zip(files, numbers, strict=False):
            groups[number].append(file.source)
            if number in unseen and file.key in self._trained:
                self.leaks.setdefault(file.key, file.source)
        duplicates = [sorted(names) for names in groups.values() if len(names) > 1]
        return sorted(duplicates, key=lambda names: (-len(names), names))

    @property
    def groups(self) -> int:
        return len(self._groups)

    def result(self) -> dict[str, Any]:
        image_hashes = np.frombuffer(self._images, np.int64)
        texts = np.frombuffer(self._texts, np.int64)
        names = np.frombuffer(self._names, np.int64)
        pairs = np.unique(np.stack([texts, image_hashes], axis=1), axis=0)
        images_per_caption = np.unique(pairs[pairs[:, 0] & 1 == 1, 0], return_counts=True)[1]
        images = len(np.unique(image_hashes))
        result: dict[str, Any] = {
            "samples": len(image_hashes),
            "images": images,
            "duplicate_images": len(np.unique(names)) - images,
            "copies": [{"source": source, "same_as": first} for source, first in self._copies.items()],
            "near_duplicates": self.near_duplicates(),
            "duplicate_rows": len(image_hashes) - len(pairs),
            "captions": len(images_per_caption),
            "shared_captions": int((images_per_caption > 1).sum()),
            "labels": {label: count for label, count in self._labels.most_common() if label},
            "splits": {split: count for split, count in self._splits.most_common() if split},
        }
        if result["splits"].keys() == {BLANK_SPLIT}:
            result["splits"] = {}
        if self._words:
            lengths = sorted(self._words)
            totals = list(itertools.accumulate(self._words[length] for length in lengths))
            middle = np.searchsorted(totals, [(totals[-1] - 1) // 2, totals[-1] // 2], side="right")
            median = (lengths[middle[0]] + lengths[middle[1]]) / 2
            result["caption_words"] = {"min": lengths[0], "median": median, "max": lengths[-1]}
        return result
