"""Which reader a source needs, and the joining of a source's several files."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from diptych.data.columns import count_known
from diptych.data.config import DataOptions
from diptych.data.extents import Spool
from diptych.data.folders import is_wanted, list_folder
from diptych.data.images import PICTURE_SUFFIXES
from diptych.data.rows import ALL_ROLES, SPLITS, Listing, Row
from diptych.data.shards.listing import Stretch, list_shards
from diptych.data.sources import Source, expand, is_hub_dataset, is_shard, name_of
from diptych.data.table_rows import list_table
from diptych.data.tables.opening import read_table
from diptych.errors import InputError
from diptych.options import flag

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FOR_TABLES = ("image_column", "text_column", "label_column", "group", "images", "sheet")


def list_rows(
    source: Source,
    options: DataOptions,
    secondary: bool = False,
    wanted: Collection[str] = ALL_ROLES,
    most: int | None = None,
) -> tuple[Listing, list[Stretch]]:
    """A source's rows and, if it is shards of more than `most` samples, where the others are.

    Columns that are not `wanted` are not looked for, so they cannot be ambiguous. A list is the files of one source.
    """
    lister = _Lister(options, secondary, wanted)
    if is_hub_dataset(source):
        return lister.hub_dataset(source), []
    patterns = source if isinstance(source, list) else [source]
    names = [name for pattern in patterns if name_of(pattern) for name in expand(os.fspath(pattern))]
    if not names:
        raise InputError("The data's name is empty. Give a table, a folder or shards.")
    if len(names) == 1 and os.path.isdir(names[0]):
        names = _data_files(Path(names[0])) or names
    if all(map(is_shard, names)):
        lister.refuse(("images", "sheet"), f"{name_of(names[0])} is a shard")
        return list_shards(names, options, secondary, most, lister.spool)
    if any(map(is_shard, names)):
        raise InputError(f"{name_of(patterns[0])} matches both shards and other files. End the pattern in .tar.")
    paths = [Path(name) for name in names]
    return _joined({str(path): (lister.path(path), _split_in_name(path, paths)) for path in paths}), []


class _Lister:
    def __init__(self, options: DataOptions, secondary: bool, wanted: Collection[str]) -> None:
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
        return list_table(read_hub_dataset(dataset), None, self.options, self.secondary, self.wanted, self.spool)

    def path(self, path: Path) -> Listing:
        if path.is_dir():
            return self._folder(path)
        if path.suffix.lower() in PICTURE_SUFFIXES:
            return Listing(
                [Row(str(path), content=path)], frozenset({"image"}), "pictures", "Pass a table or a folder."
            )
        table = read_table(path, lambda columns: count_known(columns, self.options), self.options.sheet)
        self.refuse([] if table.description.startswith("Excel") else ["sheet"], f"{path} is no workbook")
        return list_table(table, path, self.options, self.secondary, self.wanted, self.spool)

    def _folder(self, folder: Path, is_split: bool = False) -> Listing:
        entries = sorted(entry for entry in folder.iterdir() if is_wanted(entry.name))
        tables = [entry for entry in entries if entry.name.lower() in _METADATA]
        if len(tables) > 1:
            raise InputError(f"{folder} has both {tables[0].name} and {tables[1].name}. Pass the one to use.")
        if tables:
            return self.path(tables[0])
        inner = [entry for entry in entries if entry.is_dir()]
        has_pictures = any(entry.name.lower().endswith(PICTURE_SUFFIXES) for entry in entries)
        if inner and not has_pictures and all(entry.name.lower() in SPLITS for entry in inner):
            parts = {entry.name: (self._folder(entry, is_split=True), SPLITS[entry.name.lower()]) for entry in inner}
            for name, (listing, _) in parts.items():
                for row in listing.rows:
                    if row.content is None and row.source:
                        row.content = listing.locate(row.source)
                    row.source = f"{name}/{row.source}" if row.source else ""
            return _joined(parts)
        self.refuse(_FOR_TABLES, f"{folder} is a folder, not a table")
        listing = list_folder(folder, is_split)
        if found := [entry.name for entry in entries if entry.suffix.lower() in (".csv", ".tsv", ".jsonl", ".xlsx")]:
            listing = replace(listing, hint=f"To use a table in it, pass that: {folder / found[0]}")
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


def _split_in_name(path: Path, paths: Sequence[Path]) -> str:
    """The hub's files are named like train-00000-of-00004.parquet."""

    def split(one: Path) -> str:
        return SPLITS.get(one.stem.partition("-")[0].lower(), "") if one.suffix == ".parquet" else ""

    return split(path) if split(paths[0]) and split(paths[-1]) else ""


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
