"""Reading any source for a fusion model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from diptych import console
from diptych.data.checking import check_listing, inspect_images
from diptych.data.config import StoreOptions
from diptych.data.dataset import Dataset, Sample, Skipped
from diptych.data.details import MOST_BOXES, Task
from diptych.data.media.images import ImageRef
from diptych.data.questions.arrays import is_lmdb
from diptych.data.questions.region_stores import CountRule, RegionStores
from diptych.data.questions.table import list_question_table
from diptych.data.questions.text_store import list_text_store
from diptych.data.reading import announced, refuse_web_addresses, source_name, warn_of_lookalikes
from diptych.data.rows import Listing, Problem, Row
from diptych.data.sources.listing import list_rows
from diptych.data.sources.names import Source
from diptych.data.text.class_names import read_class_names
from diptych.data.text.language_names import language_of_file
from diptych.data.workers import default_workers
from diptych.errors import InputError
from diptych.files import digest

_TRUTHS = {"vqa": "answer", "choice": "answer", "classify": "label"}


@dataclass(frozen=True)
class Stores:
    """Precomputed regions. Without any, the images are opened."""

    detected: RegionStores
    given: RegionStores

    @classmethod
    def of(cls, options: StoreOptions, rule: CountRule) -> "Stores":
        return cls(
            RegionStores(options.regions, rule), RegionStores(options.given_regions, CountRule(fixed=MOST_BOXES))
        )

    def __bool__(self) -> bool:
        return bool(self.detected.stores or self.given.stores)

    def image(self, name: str, given_name: str = "") -> ImageRef | str:
        """A reference that has no content, or the reason why there is none."""
        keys = []
        for stores, wanted in ((self.detected, name), (self.given, given_name or name)):
            if not stores.stores:
                continue
            if (entry := stores.find(wanted)) is None:
                return "no regions are stored for it"
            keys.append(entry[1])
        return ImageRef(name, b"", digest("stored", keys[0]))


def is_text_store(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and is_lmdb(Path(source))


def read_fusion_dataset(
    source: Source,
    options: StoreOptions,
    task: Task,
    stores: Stores,
    *,
    needs_truth: bool = True,
    secondary: bool = False,
    answers: Sequence[str] = (),
) -> Dataset:
    return announced(inspect_fusion_dataset(source, options, task, stores, needs_truth, secondary, answers))


def inspect_fusion_dataset(
    source: Source,
    options: StoreOptions,
    task: Task,
    stores: Stores,
    needs_truth: bool = True,
    secondary: bool = False,
    answers: Sequence[str] = (),
) -> Dataset:
    """Unusable rows are listed, not raised. `answers` name the targets of a text store that has no list of its own."""
    name = source_name(source)
    if is_text_store(source):
        if not stores:
            raise InputError(f"{name} is a text store, so it needs its image store. Give that as --regions.")
        listing = list_text_store(Path(source), task, answers)
    else:
        is_stored = (lambda image_name: isinstance(stores.image(image_name), ImageRef)) if stores else None
        listing = list_rows(
            source, options, secondary, tabler=partial(list_question_table, task, needs_truth, is_stored)
        )[0]
    required = ["image", "text"]
    if task == "choice":
        required.append("choices")
    if needs_truth and task in _TRUTHS:
        required.append(_TRUTHS[task])
    for role in required:
        if role not in listing.roles:
            raise InputError(f"{name} has no {role} column, which --task {task} needs. {listing.hint}")
    language = language_of_file(source) if isinstance(source, str | os.PathLike) else None
    for row in listing.rows:
        if lack := _lack(row, task, needs_truth):
            row.content = Problem(lack)
        if task != "classify":
            row.label = ""
        if language and not row.details.language:
            row.details = replace(row.details, language=language)
    labels = sorted({row.label for row in listing.rows} - {""})
    names = None
    if options.class_names is not None and labels:
        names = read_class_names(options.class_names, set(labels), secondary, options.decoding())
    results = list(check_listing(listing, name, "", names, _images(listing, name, options, stores)))
    samples = [result for result in results if isinstance(result, Sample)]
    classes = list(dict.fromkeys(names[label] for label in labels if label in names)) if names else labels
    if stores and any(sample.details.boxes for sample in samples):
        console.warn(f"The boxes of {name} are not used, since the regions are precomputed.")
    if classes:
        warn_of_lookalikes(classes, name)
    skipped = [result for result in results if isinstance(result, Skipped)]
    return Dataset(name, samples, classes, skipped, listing.description, None, listing.remarks, listing.unused)


def _lack(row: Row, task: Task, needs_truth: bool) -> str | None:
    details = row.details
    if not row.caption and task != "classify":  # A meme may have no words.
        return "no text"
    if task == "choice" and len(details.choices) < 2:
        return "fewer than two choices"
    is_chosen = details.choice is not None and (details.rationale is not None or not details.rationales)
    has_truth = {"vqa": details.answers, "choice": is_chosen, "classify": row.label}.get(task, True)
    return f"no {_TRUTHS[task]}" if needs_truth and not has_truth else None


def _images(listing: Listing, name: str, options: StoreOptions, stores: Stores) -> dict[object, ImageRef | str]:
    if not stores:
        refuse_web_addresses(listing, name)
        return inspect_images(listing, default_workers(options.workers), options.TAKES_VIDEOS)
    images: dict[object, ImageRef | str] = {}
    for row in listing.rows:
        key = row.content or row.source
        if key in images:
            continue
        images[key] = key.reason if isinstance(key, Problem) else stores.image(row.source, row.details.given_regions)
    first_sources: dict[str, str] = {}
    for image in images.values():
        if not isinstance(image, ImageRef):
            continue
        first = first_sources.setdefault(image.key, image.source)
        if Path(first).parent != Path(image.source).parent:
            raise InputError(
                f"{name} has both {first} and {image.source}, and the same regions are found for them. "
                "Store each one's under its whole path."
            )
    return images
