"""The one sample type, and datasets of samples."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from diptych.data.config import DataOptions
from diptych.data.details import NO_DETAILS, Details
from diptych.data.media.images import ImageRef
from diptych.data.rows import Unused, splits_among
from diptych.data.shards.listing import Stretch, first_samples
from diptych.files import digest, digest_all


@dataclass(frozen=True, slots=True)
class Sample:
    """An empty string stands for a missing value."""

    image: ImageRef
    caption: str = ""
    label: str = ""
    group: str = ""
    split: str = ""  # train, val or test, where the source says
    origin: str = ""  # the key of the image that `pack` made this one from
    details: Details = NO_DETAILS
    by: str = ""  # its cell in the column that `eval --by` names
    cells: Mapping[str, Any] | None = field(default=None, compare=False)  # of the other columns, for an audit

    @property
    def key(self) -> str:
        return self.image.key

    @property
    def sketch(self) -> bytes:
        return self.image.sketch

    def is_among(self, keys: Container[str]) -> bool:
        return self.image.key in keys or self.origin in keys


@dataclass(frozen=True)
class Skipped:
    source: str
    reason: str


@dataclass(frozen=True)
class Stream:
    """The samples of shards that are not held in memory. Each is checked when it is read."""

    stretches: Sequence[Stretch]
    options: DataOptions
    names: Mapping[str, str] | None  # of the labels, if a file gives them
    needs: str  # "caption" or "label", if a row without text is unusable
    keeps: Callable[[Sample], bool] = lambda _: True

    def __len__(self) -> int:
        return sum(map(len, self.stretches))


@dataclass(frozen=True)
class Dataset:
    name: str
    samples: list[Sample]
    classes: list[str] = field(default_factory=list)  # of the whole source, also in a part of it
    skipped: list[Skipped] = field(default_factory=list)  # one for each row that was left out
    description: str = ""
    stream: Stream | None = None  # what follows `samples`
    remarks: list[str] = field(default_factory=list)  # on what was inferred in reading it
    unused: Unused = field(default_factory=dict)

    @cached_property
    def first_rows(self) -> list[Sample]:
        """The first sample of each image."""
        first: dict[str, Sample] = {}
        for sample in self.samples:
            first.setdefault(sample.image.key, sample)
        return list(first.values())

    @cached_property
    def images(self) -> list[ImageRef]:
        """Distinct by content, in order of first use."""
        return [sample.image for sample in self.first_rows]

    @cached_property
    def places(self) -> dict[str, int]:
        """Each image's index in `images`, by its key."""
        return {image.key: number for number, image in enumerate(self.images)}

    @cached_property
    def keys(self) -> set[str]:
        """The keys of its images, and of those that they were resized from."""
        return {key for sample in self.samples for key in (sample.image.key, sample.origin) if key}

    @property
    def captions(self) -> list[str]:
        return [sample.caption for sample in self.samples]

    @cached_property
    def has_captions(self) -> bool:
        return any(sample.caption for sample in self.samples)

    @cached_property
    def has_texts(self) -> bool:
        return any(sample.caption or sample.label for sample in self.samples)

    @cached_property
    def splits(self) -> set[str]:
        """The parts into which the source itself is divided."""
        return splits_among(((sample.split, sample.image.source) for sample in self.samples), self.name)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the content, but not when the files move."""
        cells = (cell for row in self.samples for cell in (row.image.key, row.caption, row.label, row.group))
        streamed: list[str] = []
        if self.stream:
            streamed = [*map(str, map(len, self.stream.stretches)), *first_samples(self.stream.stretches)]
        details = (repr(row.details) for row in self.samples if row.details is not NO_DETAILS)
        return digest_all(cell for part in (cells, self.classes, streamed, details) for cell in part)

    def where(self, keeps: Callable[[Sample], bool], name: str | None = None) -> "Dataset":
        """The samples that pass, streamed ones too."""
        stream = self.stream
        if stream is not None:
            kept = stream.keeps
            stream = replace(stream, keeps=lambda sample: kept(sample) and keeps(sample))
        return replace(self, name=name or self.name, samples=list(filter(keeps, self.samples)), stream=stream)

    def with_images(self, keys: Iterable[str], name: str) -> "Dataset":
        wanted = set(keys)
        return Dataset(name, [sample for sample in self.samples if sample.image.key in wanted], self.classes)

    def capped(self, most_images: int | None) -> "Dataset":
        """A fixed pseudo-random part, since a table's first rows are often of one kind."""
        if most_images is None or len(self.images) <= most_images:
            return self
        keys = sorted((image.key for image in self.images), key=lambda key: digest("cap", key))
        return replace(self.with_images(keys[:most_images], self.name), skipped=self.skipped)


def union(datasets: Sequence[Dataset]) -> Dataset:
    """Joins the samples that are in memory. Streams are dropped."""
    if len(datasets) == 1:
        return replace(datasets[0], stream=None)
    return Dataset(
        " + ".join(dataset.name for dataset in datasets),
        [sample for dataset in datasets for sample in dataset.samples],
        list(dict.fromkeys(name for dataset in datasets for name in dataset.classes)),
    )
