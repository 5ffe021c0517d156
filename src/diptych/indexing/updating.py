"""Bringing an index up to date. A row belongs to its source, and what that source lacks is hidden, not erased."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from diptych.data.dataset import Skipped
from diptych.data.media.raster import DECODING_VERSION
from diptych.data.reading import describe_first_skipped
from diptych.data.rows import clean
from diptych.data.sources.names import IN_MEMORY
from diptych.errors import InputError
from diptych.indexing.camera_dates import CAMERA_DATE, with_camera_dates
from diptych.indexing.embedding import Embed, add_entries
from diptych.indexing.entries import Entry, Identity, Listed, identity_of, with_types
from diptych.indexing.schema import UNKNOWN_SOURCE
from diptych.indexing.writing import IndexWriter, Stored


@dataclass(frozen=True)
class Update:
    listed: Listed
    adds: bool = False  # whether the entries are changes, and not all that their sources have
    removed: Sequence[str] = ()  # absolute paths of images, folders or sources
    prunes: bool = False


@dataclass
class Changes:
    """In images, but for `rows`."""

    images: int
    rows: int
    added: int
    changed: int  # in content
    updated: int  # in their columns
    restored: int
    hidden: int
    removed: int
    embedded: int
    skipped: list[Skipped] = field(default_factory=list)


def apply_update(index: IndexWriter, update: Update, embed: Embed, workers: int) -> Changes:
    """Rows are added first and deleted last, so that an interruption loses none."""
    before = index.listed()
    unwanted = _under(update.removed, before, index)
    if update.adds:
        entries = _as_changes(index, with_camera_dates(index, update.listed.entries, before, workers), before)
    else:
        entries = _with_classes_kept(index, update.listed.entries, before)
        entries = with_types(with_camera_dates(index, entries, before, workers))
    entries = sorted({entry.id: entry for entry in entries}.values(), key=lambda entry: (entry.image, entry.stamp))
    known = {row.id: row for row in before}
    new = [entry for entry in entries if entry.id not in known]
    returning = {entry.id for entry in entries if entry.id in known and known[entry.id].hidden}
    if new or returning:
        index.expect(entries)
    added = add_entries(index, new, before, embed, workers)
    given = [entry for entry in entries if entry.id in known or entry.id in added.keys]
    if entries and not given:
        raise InputError(f"The data has no readable image. {describe_first_skipped(added.skipped)}")

    former = set(index.manifest.sources)
    # Datasets in memory cannot be told apart, so none is ever given again.
    whole = set() if update.adds else set(update.listed.sources) - {IN_MEMORY}
    if former and former <= whole:
        whole.add(UNKNOWN_SOURCE)
    ids = {entry.id for entry in given}
    replaced = _replaced(before, given, former)
    lacking = {row.id for row in before if row.source in whole and row.id not in ids}
    hiding = (lacking | unwanted) - replaced
    reach = {*update.listed.sources, UNKNOWN_SOURCE} if entries or unwanted else {row.source for row in before}
    hidden = hiding | {row.id for row in before if row.hidden and row.source in reach} - ids - replaced
    erased = hidden if update.prunes else set()
    index.set_hidden(returning - hiding, False)
    index.set_hidden({row_id for row_id in hiding - erased if not known[row_id].hidden}, True)
    index.delete(replaced | erased, erases=update.prunes)
    if former & whole:
        index.change(sources=tuple(sorted(former - whole)))

    shown = [row for row in index.listed() if not row.hidden]
    earlier = {_image(row): row.key for row in before}
    kept = {(row.image, row.stamp) for row in before if row.decoding == DECODING_VERSION and not row.hidden}
    now = {_image(entry): added.keys[entry.id] for entry in new if entry.id in added.keys}
    return Changes(
        images=len(set(map(_image, shown))),
        rows=len(shown),
        added=len(now.keys() - earlier.keys()),
        changed=sum(earlier.get(image, key) != key for image, key in now.items()),
        updated=len({_image(entry) for entry in new if (entry.image, entry.stamp) in kept}),
        restored=len(set(map(_image, shown)) & earlier.keys() - {_image(row) for row in before if not row.hidden}),
        hidden=len({_image(known[row_id]) for row_id in hidden - erased}),
        removed=len({_image(known[row_id]) for row_id in erased}),
        embedded=added.embedded,
        skipped=[*update.listed.skipped, *added.skipped],
    )


def _image(row: Stored | Entry) -> Identity:
    return identity_of(row.image, row.stamp)


def _replaced(stored: Iterable[Stored], given: Sequence[Entry], former: Collection[str]) -> set[str]:
    """The ids of rows whose source now has other rows for their image."""
    ids = {entry.id for entry in given}
    images = {(entry.source, _image(entry)) for entry in given}
    images |= {(UNKNOWN_SOURCE, _image(entry)) for entry in given if entry.source in former}
    return {row.id for row in stored if row.id not in ids and (row.source, _image(row)) in images}


def _with_classes_kept(index: IndexWriter, entries: Sequence[Entry], stored: Sequence[Stored]) -> list[Entry]:
    """A class folder whose neighbours are unmounted no longer looks like one."""
    if "label" not in index.manifest.columns:
        return list(entries)
    folders = {(entry.source, os.path.dirname(entry.image)) for entry in entries if not entry.cells}
    folders = {(source, parent) for source, parent in folders if os.path.isdir(source)}
    rows = {folder: row for row in stored if (folder := (row.source, os.path.dirname(row.image))) in folders}
    cells = index.cells_at([row.place for row in rows.values()])
    for row_cells in cells.values():
        row_cells.pop(CAMERA_DATE, None)
    kept = {
        folder: cells[row.id]
        for folder, row in rows.items()
        if cells[row.id] in ({"label": clean(name)} for name in Path(folder[1]).parts)
    }
    return [
        replace(entry, cells=entry.cells or kept.get((entry.source, os.path.dirname(entry.image)), {}))
        for entry in entries
    ]


def _as_changes(index: IndexWriter, entries: Sequence[Entry], stored: Sequence[Stored]) -> list[Entry]:
    """A single row for a file that a source has in a single row changes that row's cells. Any other is added."""
    counts = Counter(map(_image, entries))
    singles = {_image(entry) for entry in entries if counts[_image(entry)] == 1 and isinstance(entry.location, Path)}
    rows = [row for row in stored if _image(row) in singles and not row.hidden]
    sizes = Counter((row.source, row.image) for row in rows)
    targets = defaultdict(list)
    for row in rows:
        if sizes[row.source, row.image] == 1:
            targets[_image(row)].append(row)
    cells = index.cells_at([row.place for image_rows in targets.values() for row in image_rows])
    changes = []
    for entry in entries:
        changed = [
            replace(entry, source=row.source, cells={**cells[row.id], **entry.cells})
            for row in targets.get(_image(entry), ())
        ]
        changes += changed or [entry]
    return with_types(changes, index.manifest.forms)


def _under(paths: Sequence[str], stored: Sequence[Stored], index: IndexWriter) -> set[str]:
    """The ids of the rows whose image or source is one of the paths, or lies below one."""
    wanted = set(paths)
    if not wanted:
        return set()
    ids: set[str] = set()
    met: set[str] = set()
    for row in stored:
        if matched := wanted.intersection((row.source, row.image, *_folders_above(row.image))):
            ids.add(row.id)
            met |= matched
    # An interrupted run may have deleted them already, and still has to erase them.
    missing = sorted(wanted - met)
    if missing and not index.manifest.is_erasing:
        if missing[0] in index.manifest.sources:
            raise InputError(
                f"{index.folder} is from a release that did not record which rows {missing[0]} gave. Remove their "
                "images by their folder, or index the remaining sources into a new folder."
            )
        raise InputError(f"{index.folder} has no image, folder or source {missing[0]}, so nothing was changed.")
    return ids


def _folders_above(path: str) -> Iterable[str]:
    while (parent := os.path.dirname(path)) != path:
        yield parent
        path = parent
