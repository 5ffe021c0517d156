"""What a captioner learns from: a sentence or an image, with its text in one language or several."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from diptych.data.dataset import Dataset, Skipped
from diptych.data.media.images import ImageRef
from diptych.errors import InputError
from diptych.files import digest_all


@dataclass(frozen=True, slots=True)
class Example:
    read: str | ImageRef  # by the encoder
    texts: Mapping[str, str]  # by language
    group: str = ""  # which stays on one side of a split
    split: str = ""
    origin: str = ""  # as a sample's

    @property
    def key(self) -> str:
        return self.read.key if isinstance(self.read, ImageRef) else self.read

    @property
    def sketch(self) -> bytes:
        return self.read.sketch if isinstance(self.read, ImageRef) else b""

    @property
    def sentence(self) -> str:
        """What the encoder reads or, for an image, could read."""
        return self.read if isinstance(self.read, str) else next(iter(self.texts.values()))


@dataclass(frozen=True)
class Corpus:
    name: str
    examples: list[Example]
    skipped: list[Skipped] = field(default_factory=list)

    @classmethod
    def of_pairs(cls, dataset: Dataset, language: str) -> "Corpus":
        if not dataset.has_captions:
            raise InputError(f"{dataset.name} has labels, but no captions. Name their column with --text-column.")
        rows = (row for row in dataset.samples if row.caption)
        examples = [Example(row.image, {language: row.caption}, row.group, origin=row.origin) for row in rows]
        return cls(dataset.name, examples, dataset.skipped)

    @cached_property
    def inputs(self) -> dict[str, str | ImageRef]:
        """What the encoder reads, once each, by key."""
        return {example.key: example.read for example in self.examples}

    @property
    def has_images(self) -> bool:
        return isinstance(self.examples[0].read, ImageRef)

    @property
    def unit(self) -> str:
        return "image" if self.has_images else "sentence"

    @cached_property
    def languages(self) -> list[str]:
        return list(dict.fromkeys(language for example in self.examples for language in example.texts))

    @cached_property
    def fingerprint(self) -> str:
        return digest_all(
            cell for example in self.examples for cell in (example.key, *example.texts, *example.texts.values())
        )

    def where(self, keeps: Callable[[Example], bool], name: str | None = None) -> "Corpus":
        return replace(self, name=name or self.name, examples=list(filter(keeps, self.examples)))


def joined(parts: Sequence[Corpus]) -> Corpus:
    return Corpus(" + ".join(part.name for part in parts), [example for part in parts for example in part.examples])
