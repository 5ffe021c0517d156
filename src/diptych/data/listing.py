"""Which reader a source needs, and the joining of a source's several files."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from diptych.data.columns import count_known
from diptych.data.config import DataOptions
from diptych.data.extents import Spool
from diptych.data.folders import MAX_DEPTH, is_wanted, list_folder
from diptych.data.images import MEDIA_SUFFIXES, PICTURE_SUFFIXES
from diptych.data.rows import ALL_ROLES, BLANK_SPLIT, SPLITS, Listing, Problem, Row, split_named
from diptych.data.shards.listing import Stretch, list_shards
from diptych.data.sources import SHARD_SUFFIXES, Source, expand, is_hub_dataset, is_shard, name_of
from diptych.data.table_rows import list_table
from diptych.data.tables.opening import read_table
from diptych.data.tables.table import Table
from diptych.errors import InputError
from diptych.options import flag

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx")
_DATA_SUFFIXES = (*MEDIA_SUFFIXES, *SHARD_SUFFIXES, ".parquet", *_METADATA)
_ONE_SPLIT = 'Name one split, by its folder or a pattern such as "*train*", and the others with --val and --test.'
_FOR_TABLES = ("image_column", "text_column", "label_column", "group", "images", "sheet")

Tabler = Callable[[Table, Path | None, DataOptions, bool, Collection[str], Spool], Listing]


def list_rows(
    source: Source,
    options: DataOptions,
    secondary: bool = False,
    wanted: Collection[str] = ALL_ROLES,
    most: int | None = None,
    tabler: Tabler = list_table,
) -> tuple[Listing, list[Stretch]]:
    """A source's rows and, if it is shards of more than `most` samples, where the others are.

    Columns that are not `wanted` are not looked for, so they cannot be ambiguous. A list is the files of one source.
    """
    lister = _Lister(options, secondary, wanted, tabler)
    if is_hub_dataset(source):
        return lister.hub_dataset(source), []
    patterns = source if isinstance(source, list) else [source]
    names = [name for pattern in patterns if name_of(pattern) for name in expand(os.fspath(pattern))]
    if not names:
        raise InputError("The data's name is empty. Give a table, a folder or shards.")
    if len(names) == 1 and os.path.isdir(names[0]):
        names = _data_files(Path(names[0])) or names
    splits = _splits_in_names(names)
    if all(map(is_shard, names)):
        lister.refuse(("images", "sheet"), f"{name_of(names[0])} is a shard")
        return list_shards(names, options, secondary, most, lister.spool)
    if any(map(is_shard, names)):
        raise InputError(f"{name_of(patterns[0])} matches both shards and other files. End the pattern in .tar.")
    return _joined({name: (lister.path(Path(name)), split) for name, split in zip(names, splits, strict=True)}), []


class _Lister:
    def __init__(self, options: DataOptions, secondary: bool, wanted: Collection[str], tabler: Tabler) -> None:
        self._list_table = tabler
        self.options, self.secondary, self.wanted, self.spool = options, secondary, wanted, Spool()

    def refuse(self, names: Sequence[str], reason: str) -> None:
        for name in () if self.secondary else names:
            if getattr(self.options, name) is not None:
                raise InputError(f"{flag(name)} would have no effect: {reason}.")

    def hub_dataset(self, dataset: Source) -> Listing:
        from diptych.data.tables.arrow import read_hub_dataset

        if isinstance(dataset, Mapping):
            if unknown := [str(key) for key in dataset if str(key).lower() not in SPLITS]:
                raise InputError(f"The dataset has a split '{unknown[0]}'. Pass one split, as in dataset['train'].")
            return _joined({key: (self.hub_dataset(part), SPLITS[key.lower()]) for key, part in dataset.items()})
        self.refuse(["sheet"], "the data is no workbook")
        return self._list_table(read_hub_dataset(dataset), None, self.options, self.secondary, self.wanted, self.spool)

    def path(self, path: Path) -> Listing:
        if path.is_dir():
            return self._folder(path)
        if path.suffix.lower() in MEDIA_SUFFIXES:
            return Listing(
                [Row(str(path), content=path)], frozenset({"image"}), "pictures", "Pass a table or a folder."
            )
        table = read_table(path, lambda columns: count_known(columns, self.options), self.options.sheet)
        self.refuse([] if table.description.startswith("Excel") else ["sheet"], f"{path} is no workbook")
        return self._list_table(table, path, self.options, self.secondary, self.wanted, self.spool)

    def _folder(self, folder: Path, is_split: bool = False) -> Listing:
        entries = sorted(entry for entry in folder.iterdir() if is_wanted(entry.name))
        tables = [entry for entry in entries if entry.name.lower() in _METADATA]
        if len(tables) > 1:
            raise InputError(f"{folder} has both {tables[0].name} and {tables[1].name}. Pass the one to use.")
        if tables:
            return _with_splits_of_paths(self.path(tables[0]))
        if not is_split and (splits := self._split_folders(folder)):
            parts = {}
            for inner in splits:
                name, listing = inner.relative_to(folder).as_posix(), self._split(inner)
                for row in listing.rows:
                    if row.content is None:
                        row.content = Problem(row.lack) if row.lack else listing.locate(row.source)
                    row.source = f"{name}/{row.source}" if row.source else ""
                parts[name] = listing, SPLITS[inner.name.lower()]
            return _joined(parts)
        self.refuse(_FOR_TABLES, f"{folder} is a folder, not a table")
        listing = list_folder(folder, is_split, self.options.TAKES_VIDEOS)
        beside = [*entries, *sorted(folder.glob("annotations/*"), key=lambda path: ("caption" not in path.name, path))]
        if listing.roles == {"image"} and (found := [entry for entry in beside if entry.suffix.lower() in _TABLES]):
            advice = f"To use a table in it, pass that: {found[0]}"
            listing = replace(listing, description=f"{listing.description}. {advice}", hint=advice)
        return listing

    def _split_folders(self, folder: Path) -> list[Path]:
        """Those of train, val and test, also inside the extra folders that unpacking an archive leaves."""
        for _ in range(MAX_DEPTH):
            entries = sorted(entry for entry in folder.iterdir() if is_wanted(entry.name))
            if any(entry.name.lower().endswith(PICTURE_SUFFIXES) for entry in entries):
                break
            inner = [entry for entry in entries if entry.is_dir() and _holds_data(entry)]
            splits = [entry for entry in inner if entry.name.lower() in SPLITS]
            if splits == inner:
                return splits
            if len(splits) > 1 and "label" in self.wanted:
                other = next(entry for entry in inner if entry not in splits)
                raise InputError(
                    f"{folder} has the splits {splits[0].name} and {splits[1].name}, but also '{other.name}', which "
                    "is none. Pass one split's folder, and the others with --val and --test."
                )
            if len(inner) != 1:
                break
            folder = inner[0]
        return []

    def _split(self, folder: Path) -> Listing:
        if not (files := _data_files(folder)):
            return self._folder(folder, is_split=True)
        if is_shard(files[0]):
            raise InputError(f"{folder.parent} has a folder of shards for each split. {_ONE_SPLIT}")
        return _joined({file: (self.path(Path(file)), "") for file in files})


def _holds_data(folder: Path) -> bool:
    for parent, folders, files in os.walk(folder):
        folders[:] = filter(is_wanted, folders)
        if any(is_wanted(name) and name.lower().endswith(_DATA_SUFFIXES) for name in files):
            return True
        if any(os.path.islink(os.path.join(parent, name)) for name in folders):
            return True
    return False


def _with_splits_of_paths(listing: Listing) -> Listing:
    """One metadata file may list the pictures of train/ and test/."""
    folders = [row.source.replace("\\", "/").removeprefix("./").partition("/")[0] for row in listing.rows]
    is_divided = len({SPLITS.get(folder.lower()) for folder in folders} - {None}) > 1
    if is_divided and {row.split for row in listing.rows} <= {"", BLANK_SPLIT}:
        for row, folder in zip(listing.rows, folders, strict=True):
            row.split = split_named(folder)
    return listing


def _data_files(folder: Path) -> list[str]:
    """The shards, or else the Parquet files, of a folder that holds no pictures of its own."""
    names = sorted(filter(is_wanted, os.listdir(folder)))
    if any(name.lower().endswith(PICTURE_SUFFIXES) or name.lower() in _METADATA for name in names):
        return []
    if any((folder / name).is_dir() and not name.startswith("_") for name in names):
        return _data_files(folder / "data") if (folder / "data").is_dir() else []
    found = list(filter(is_shard, names)) or [name for name in names if name.lower().endswith(".parquet")]
    return [str(folder / name) for name in found]


def _splits_in_names(names: Sequence[str]) -> list[str]:
    """Of files named like train-00000-of-00004.parquet or cc3m-validation-0000.tar, if they are of several splits."""
    found = []
    shared = len(os.path.commonprefix([name_of(name) for name in names]).rpartition("/")[0])  # noqa: RUF071
    for name in names:
        words = {SPLITS[word] for word in re.findall("[a-z]+", name_of(name)[shared:].lower()) if word in SPLITS}
        found.append(words.pop() if len(words) == 1 else "")
    if len(set(found) - {""}) < 2:
        return [""] * len(names)
    if is_shard(names[0]) or not all(found):
        first, second = sorted(set(found) - {""})[:2]
        examples = " and ".join(name_of(names[found.index(split)]) for split in (first, second))
        raise InputError(f"{examples} belong to different splits. {_ONE_SPLIT}")
    return found


def _joined(parts: dict[str, tuple[Listing, str]]) -> Listing:
    """Listings by their names, each with the split that all its rows belong to, if any."""
    first = next(iter(parts.values()))[0]
    if len(parts) == 1:
        return first
    rows = []
    for listing, split in parts.values():
        for row in listing.rows:
            if row.content is None and row.source and "://" not in row.source:
                row.content = listing.locate(row.source)
            row.split = split or row.split
            rows.append(row)
    roles = frozenset(role for listing, _ in parts.values() for role in listing.roles)
    return Listing(rows, roles, f"{len(parts):,} parts; {first.description}", first.hint, unit=first.unit)
