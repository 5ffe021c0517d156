"""The one sample type, and the reading of any source into it."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from diptych import console
from diptych.data.class_names import read_class_names
from diptych.data.config import DataOptions
from diptych.data.images import Picture, UnreadableImageError, inspect_picture
from diptych.data.rows import ALL_ROLES, Row, list_rows
from diptych.data.workers import default_workers, map_ahead
from diptych.errors import InputError
from diptych.files import digest

_SKIPPED_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Sample:
    """An empty string stands for a missing value."""

    picture: Picture
    caption: str = ""
    label: str = ""
    group: str = ""


@dataclass(frozen=True)
class Skipped:
    source: str
    reason: str


@dataclass(frozen=True)
class Dataset:
    name: str
    samples: list[Sample]
    classes: list[str] = field(default_factory=list)  # of the whole source, also in a part of it
    skipped: list[Skipped] = field(default_factory=list)  # one for each row that was left out
    description: str = ""

    @cached_property
    def pictures(self) -> list[Picture]:
        """Distinct by content, in order of first use."""
        first: dict[str, Picture] = {}
        for sample in self.samples:
            first.setdefault(sample.picture.key, sample.picture)
        return list(first.values())

    @cached_property
    def has_captions(self) -> bool:
        return any(sample.caption for sample in self.samples)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the content, but not when the files move."""
        cells = (cell for row in self.samples for cell in (row.picture.key, row.caption, row.label, row.group))
        return digest(*cells, *self.classes)

    def with_pictures(self, keys: Iterable[str], name: str) -> "Dataset":
        wanted = set(keys)
        return Dataset(name, [sample for sample in self.samples if sample.picture.key in wanted], self.classes)

    def capped(self, most_pictures: int | None) -> "Dataset":
        """A fixed pseudo-random part, since a table's first rows are often of one kind."""
        if most_pictures is None or len(self.pictures) <= most_pictures:
            return self
        keys = sorted((picture.key for picture in self.pictures), key=lambda key: digest("cap", key))
        return replace(self.with_pictures(keys[:most_pictures], self.name), skipped=self.skipped)


def read_dataset(source: Path, options: DataOptions, *, need_text: bool = True, secondary: bool = False) -> Dataset:
    """Read a source for use: say what was skipped, and refuse it if nothing is left.

    The options were written for a command's main source. A `secondary` one ignores the column names
    that it lacks, and a class list that has none of its labels.
    """
    dataset = inspect_source(source, options, need_text=need_text, secondary=secondary)
    if not dataset.samples:
        first = dataset.skipped[0] if dataset.skipped else None
        cause = f"The first is {first.source}: {first.reason}." if first else "It has only a header."
        if first and "not found" in first.reason:
            cause += " Paths are relative to the table; pass --images if the pictures are elsewhere."
        raise InputError(f"{source} has no usable row. {cause}")
    warn_of_skipped(dataset.skipped, str(source))
    return dataset


def inspect_source(source: Path, options: DataOptions, *, need_text: bool | None, secondary: bool = False) -> Dataset:
    """Read a source and decode each of its pictures once. Unusable rows are listed, not raised.

    If `need_text` is None, a row needs a caption or label where the source has any.
    """
    listing = list_rows(source, options, secondary, ("image",) if need_text is False else ALL_ROLES)
    if need_text is None:
        need_text = bool(listing.roles & {"text", "label"})
    if "image" not in listing.roles:
        raise InputError(f"{source} has no column of pictures. {listing.hint}")
    if need_text and not listing.roles & {"text", "label"}:
        raise InputError(f"{source} has no captions or labels. {listing.hint}")
    name = str(source)
    labels = sorted({row.label for row in listing.rows} - {""})
    names = {label: label for label in labels}
    if options.class_names is not None and labels:
        names = read_class_names(options.class_names, names, may_be_foreign=secondary) or names
    classes = list(dict.fromkeys(names.values()))
    _warn_of_lookalikes(classes, name)
    if need_text and "text" not in listing.roles and classes and all(re.fullmatch(r"n?\d+", one) for one in classes):
        console.warn(
            f"The labels of {name}, such as '{classes[0]}', mean little as text. Name them with --class-names."
        )
    pictures = _inspect_pictures(listing.rows, options.workers)
    samples, skipped = [], []
    for row in listing.rows:
        picture = pictures.get(row.source, "no picture is named")
        if isinstance(picture, str):
            skipped.append(Skipped(row.source or name, picture + row.place))
        elif need_text and not (row.caption or row.label):
            skipped.append(Skipped(row.source, f"no {'caption' if 'text' in listing.roles else 'label'}{row.place}"))
        else:
            samples.append(Sample(picture, row.caption, names.get(row.label, ""), row.group))
    return Dataset(name, samples, classes, skipped, listing.description)


def count_shared_pictures(first: Dataset, second: Dataset) -> int:
    return len({picture.key for picture in first.pictures} & {picture.key for picture in second.pictures})


def warn_of_skipped(skipped: Sequence[Skipped], source: str) -> None:
    if skipped:
        reasons = {entry.source: entry.reason for entry in reversed(skipped)}
        lines = [f"  {console.one_line(name)}: {reasons[name]}" for name in list(reversed(reasons))[:_SKIPPED_SHOWN]]
        if len(reasons) > _SKIPPED_SHOWN:
            lines.append(f"  and {len(reasons) - _SKIPPED_SHOWN:,} more, which `diptych check` lists.")
        console.warn("\n".join([f"skipped {console.counted(len(skipped), 'row')} of {source}:", *lines]))


def _warn_of_lookalikes(classes: Sequence[str], source: str) -> None:
    """To most tokenizers such names are equal, and a tie between them earns nothing."""
    seen: dict[str, str] = {}
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(". ")
        if seen.setdefault(plain, name) != name:
            console.warn(
                f"In {source}, '{seen[plain]}' and '{name}' count as two classes. If they are one, spell them alike."
            )
            return


def _inspect_pictures(rows: Sequence[Row], workers: int | None) -> dict[str, Picture | str]:
    """For each source, its picture or the reason why there is none."""
    paths = {row.source: row.path for row in rows if row.path is not None}

    def inspect(source: str) -> Picture | str:
        if source.startswith(("http://", "https://")):
            return "a web address; download the pictures first, for example with img2dataset"
        try:
            return inspect_picture(source, paths[source])
        except UnreadableImageError as error:
            return error.reason

    pictures = {}
    results = map_ahead(inspect, paths, default_workers() if workers is None else workers)
    with console.progress("Checking pictures", len(paths), "files") as meter:
        for source, result in zip(paths, results, strict=True):
            pictures[source] = result
            meter.advance()
    return pictures
