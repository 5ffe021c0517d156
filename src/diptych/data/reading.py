"""Reading any source into a dataset."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from diptych import console
from diptych.data.checking import check_listing, inspect_images
from diptych.data.config import DataOptions
from diptych.data.dataset import Dataset, Sample, Skipped, Stream
from diptych.data.media.images import MEDIA_SUFFIXES, ImageRef, UnreadableImageError, inspect_image
from diptych.data.rows import ALL_ROLES, Listing
from diptych.data.sources.listing import Tabler, list_rows
from diptych.data.sources.names import Source, name_of
from diptych.data.sources.walking import describe_unused
from diptych.data.tables.to_rows import list_table
from diptych.data.text.class_names import read_class_names
from diptych.data.workers import default_workers
from diptych.errors import InputError

# Of shards, training holds this many samples in memory: enough for the largest held-out part.
HELD_SAMPLES = 10_000
_SKIPPED_SHOWN = 5
_ROWS_PROBED = 400


def read_dataset(
    source: Source,
    options: DataOptions,
    *,
    need_text: bool | None = True,
    secondary: bool = False,
    streams: bool = False,
    most_rows: int | None = None,
    tabler: Tabler = list_table,
) -> Dataset:
    """Read a source for use: say what was skipped, and refuse it if nothing is left.

    The options were written for a command's main source. A `secondary` one ignores the column names
    that it lacks, and a class list that has none of its labels. With `streams`, long shards are not held in memory.
    Of more than `most_rows`, evenly spaced ones are read.
    """
    dataset = inspect_source(
        source, options, need_text=need_text, secondary=secondary, streams=streams, most_rows=most_rows, tabler=tabler
    )
    return announced(dataset)


def announced(dataset: Dataset) -> Dataset:
    warn_of_reading(dataset, dataset.name)
    refuse_empty(dataset)
    warn_of_skipped(dataset.skipped, dataset.name)
    return dataset


def warn_of_reading(read: Listing | Dataset, source: str) -> None:
    """Warn of what was inferred, and what was left alone."""
    for remark in read.remarks:
        console.warn(remark)
    if read.unused:
        console.warn(describe_unused(read.unused, source))


def read_images(sources: Sequence[Source], options: DataOptions) -> tuple[list[ImageRef], list[Skipped]]:
    """The images of a command's arguments (files, folders or tables), each once."""
    images: dict[tuple[str, str], ImageRef] = {}
    skipped = []
    for source in sources:
        path = Path(os.path.expanduser(name_of(source)))
        if path.suffix.lower() in MEDIA_SUFFIXES and not os.path.isdir(path) and "*" not in str(path):
            try:
                image = inspect_image(str(path), path)
                images[image.name, image.key] = image
            except UnreadableImageError as error:
                # One damaged file among a shell's `*.jpg` should not stop the rest. A missing one is a typo.
                if not os.path.exists(path) or len(sources) == 1:
                    raise
                skipped.append(Skipped(str(path), error.reason))
                warn_of_skipped(skipped[-1:], "the arguments")
        else:
            dataset = read_dataset(source, options, need_text=False)
            images |= {(row.image.name, row.image.key): row.image for row in dataset.samples}
            skipped += dataset.skipped
    if not images:
        raise InputError("Give at least one readable image, video, folder or table.")
    return list(images.values()), skipped


def refuse_empty(dataset: Dataset) -> None:
    if not dataset.samples:
        raise InputError(f"{dataset.name} has no usable row. {describe_first_skipped(dataset.skipped)}")


def inspect_source(
    source: Source,
    options: DataOptions,
    *,
    need_text: bool | None,
    secondary: bool = False,
    streams: bool = False,
    most_rows: int | None = None,
    tabler: Tabler = list_table,
) -> Dataset:
    """Read a source and decode each of its images once. Unusable rows are listed, not raised.

    If `need_text` is None, a row needs a caption or label where the source has any.
    """
    name = source_name(source)
    wanted = ("image",) if need_text is False else ALL_ROLES
    listing, stretches = list_rows(source, options, secondary, wanted, HELD_SAMPLES if streams else None, tabler)
    if most_rows is not None:
        listing = replace(listing, rows=listing.rows[:: 1 + len(listing.rows) // most_rows])
    has_text = bool(listing.roles & {"text", "label"})
    if "image" not in listing.roles:
        raise InputError(f"{name} has no column of images. {listing.hint}")
    refuse_web_addresses(listing, name)
    if need_text and not has_text:
        raise InputError(f"{name} has no captions or labels. {listing.hint}")
    needs = ""
    if need_text is not False and has_text:
        needs = "caption" if "text" in listing.roles else "label"
    labels = sorted({row.label for row in listing.rows} - {""})
    names = None
    if options.class_names is not None and labels:
        names = read_class_names(options.class_names, set(labels), secondary, options.decoding())
    classes = list(dict.fromkeys(names.values())) if names else labels
    warn_of_lookalikes(classes, name)
    if needs == "label" and classes and all(re.fullmatch(r"n?\d+", label) for label in classes):
        console.warn(
            f"The labels of {name}, such as '{classes[0]}', mean little as text. Name them with --class-names."
        )
    samples: list[Sample] = []
    skipped: list[Skipped] = []
    images = inspect_images(listing, default_workers(options.workers), options.TAKES_VIDEOS)
    for result in check_listing(listing, name, needs, names, images):
        if isinstance(result, Sample):
            samples.append(result)
        else:
            skipped.append(result)
    stream = Stream(stretches, options, names, needs) if stretches else None
    return Dataset(name, samples, classes, skipped, listing.description, stream, listing.remarks, listing.unused)


def source_name(source: Source) -> str:
    if not isinstance(source, list):
        return name_of(source)
    return name_of(source[0]) + (f" and {len(source) - 1:,} more" if len(source) > 1 else "")


def describe_first_skipped(skipped: Sequence[Skipped]) -> str:
    if not skipped:
        return "It has only a header."
    cause = f"The first is {console.one_line(skipped[0].source)}: {skipped[0].reason}."
    if "not found" in skipped[0].reason:
        cause += " Paths are relative to the table; pass --images if the images are elsewhere."
    return cause


def warn_of_skipped(skipped: Sequence[Skipped], source: str) -> None:
    if skipped:
        reasons = {entry.source: entry.reason for entry in reversed(skipped)}
        lines = [f"  {console.one_line(name)}: {reasons[name]}" for name in list(reversed(reasons))[:_SKIPPED_SHOWN]]
        if len(reasons) > _SKIPPED_SHOWN:
            lines.append(f"  and {len(reasons) - _SKIPPED_SHOWN:,} more, which `diptych check` lists.")
        console.warn("\n".join([f"skipped {console.counted(len(skipped), 'row')} of {source}:", *lines]))


def refuse_web_addresses(listing: Listing, name: str) -> None:
    probes = [row for row in listing.rows[:: max(1, len(listing.rows) // _ROWS_PROBED)] if row.source]
    if probes and all(row.content is None and row.source.startswith(("http://", "https://")) for row in probes):
        raise InputError(
            f"{name} lists web addresses, and Diptych downloads no images. Fetch them with img2dataset "
            "(--output_format webdataset), and pass its folder."
        )


def warn_of_lookalikes(classes: Sequence[str], source: str) -> None:
    """To most tokenizers such names are equal, and a tie between them earns nothing."""
    seen: dict[str, str] = {}
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(". ")
        if seen.setdefault(plain, name) != name:
            console.warn(
                f"In {source}, '{seen[plain]}' and '{name}' count as two classes. If they are one, spell them alike."
            )
            return
