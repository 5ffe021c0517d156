"""Which reader a source needs, and the joining of a source's several files."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from diptych.data.config import DataOptions
from diptych.data.media.extents import Spool
from diptych.data.media.images import IMAGE_SUFFIXES, MEDIA_SUFFIXES
from diptych.data.rows import ALL_ROLES, BLANK_SPLIT, SPLITS, Listing, Problem, Row, split_named, splits_in
from diptych.data.shards.listing import Stretch, list_shards
from diptych.data.sources.folders import list_folder
from diptych.data.sources.locating import UncertainPlaceError
from diptych.data.sources.names import SHARD_SUFFIXES, Source, is_hub_dataset, is_shard, name_of
from diptych.data.sources.patterns import expand
from diptych.data.sources.walking import IMAGES, MAX_DEPTH, find_unused, is_wanted
from diptych.data.tables.columns import count_known
from diptych.data.tables.flattening import flattened
from diptych.data.tables.opening import read_table
from diptych.data.tables.table import Table
from diptych.data.tables.to_rows import list_table
from diptych.errors import InputError
from diptych.options import flag

# The hub's names for the table of a folder, and Roboflow's.
_METADATA = "metadata.csv metadata.jsonl metadata.parquet _annotations.coco.json _annotations.csv _classes.csv".split()
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".parquet")
_DATA_SUFFIXES = (*MEDIA_SUFFIXES, *SHARD_SUFFIXES, ".parquet", *_METADATA)
_ONE_SPLIT = 'Name one split, by its folder or a pattern such as "*train*", and the others with --val and --test.'
_FOR_TABLES = ("image_column", "text_column", "label_column", "group", "images", "sheet")
_MOST_TABLES_TRIED = 8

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
        lister.refuse_levels()
        return list_shards(names, options, secondary, most, lister.spool)
    if any(map(is_shard, names)):
        raise InputError(f"{name_of(patterns[0])} matches both shards and other files. End the pattern in .tar.")
    return _joined({name: (lister.path(Path(name)), split) for name, split in zip(names, splits, strict=True)}), []


class _Lister:
    def __init__(self, options: DataOptions, secondary: bool, wanted: Collection[str], tabler: Tabler) -> None:
        self._list_table = tabler
        self.options = options
        self.secondary = secondary
        self.wanted = wanted
        self.spool = Spool()

    def refuse(self, names: Sequence[str], reason: str) -> None:
        if self.secondary:
            return
        for name in names:
            if getattr(self.options, name) is not None:
                raise InputError(f"{flag(name)} would have no effect: {reason}.")

    def refuse_levels(self) -> None:
        """Any labels have a first level."""
        if self.options.label_level != 1:
            self.refuse(["label_level"], "the classes are no folders")

    def hub_dataset(self, dataset: Source) -> Listing:
        from diptych.data.tables.arrow import read_hub_dataset

        if isinstance(dataset, Mapping):
            if unknown := [str(key) for key in dataset if str(key).lower() not in SPLITS]:
                raise InputError(f"The dataset has a split '{unknown[0]}'. Pass one split, as in dataset['train'].")
            return _joined({key: (self.hub_dataset(part), SPLITS[key.lower()]) for key, part in dataset.items()})
        self.refuse(["sheet"], "the data is no workbook")
        return self._rows_of(read_hub_dataset(dataset), None)

    def path(self, path: Path) -> Listing:
        if path.is_dir():
            return self._whole_folder(path)
        if path.suffix.lower() in MEDIA_SUFFIXES:
            return Listing([Row(str(path), content=path)], frozenset({"image"}), "images", "Pass a table or a folder.")
        options = self.options
        decoding = self.options.decoding(self.secondary)
        table = read_table(path, lambda columns: count_known(columns, options), options.sheet, decoding)
        if not table.description.startswith("Excel"):
            self.refuse(["sheet"], f"{path} is no workbook")
        return self._rows_of(table, path)

    def _rows_of(self, table: Table, path: Path | None) -> Listing:
        self.refuse_levels()
        return self._list_table(flattened(table), path, self.options, self.secondary, self.wanted, self.spool)

    def _whole_folder(self, folder: Path) -> Listing:
        """With the files that it leaves unused."""
        table = _metadata_in(folder)
        splits = {} if table else {inner: min(splits_in(inner.name)) for inner in self._split_folders(folder)}
        if table:
            listing = _with_splits_of_paths(self.path(table))
        elif any(_metadata_in(inner) or _data_files(inner) for inner in splits):
            listing = _joined({str(inner): (self._split(inner, folder), split) for inner, split in splits.items()})
        else:
            listing = self._images(folder, splits)
            if not splits:
                _follow_inner_splits(listing, folder)
        return replace(listing, unused=find_unused(folder, listing))

    def _images(self, folder: Path, splits: Mapping[Path, str]) -> Listing:
        """A folder that says nothing about its images may hold a table that does, as a labelling tool's export."""
        listing = list_folder(folder, self.options, self.secondary, self.wanted, splits)
        if listing.roles == {"image"} and {"text", "label"} & set(self.wanted):
            tables = list(islice(self._tables_in(folder), 2))
            if tables:
                path, table = tables[0]
                if len(tables) == 1 and table is not None and _lists_most(table, folder, listing):
                    remarks = [f"{folder} is read by its table {path.name}.", *table.remarks]
                    return replace(_with_splits_of_paths(table), remarks=remarks)
                advice = f"To use a table in it, pass that: {path}"
                listing = replace(listing, description=f"{listing.description}. {advice}", hint=advice)
        self.refuse(_FOR_TABLES, f"{folder} is a folder, not a table")
        return listing

    def _tables_in(self, folder: Path) -> Iterator[tuple[Path, Listing | None]]:
        """Tables with images and texts, except held-out splits. A table that still needs --images has no listing."""
        files = [*folder.iterdir(), *folder.glob("annotations/*")]
        tables = [file for file in files if file.suffix.lower() in _TABLES and is_wanted(file.name)]
        tables = [file for file in tables if splits_in(file.stem) <= {"train"}]
        tables.sort(key=lambda file: ("caption" not in file.name.lower(), not splits_in(file.stem), file))
        for table in tables[:_MOST_TABLES_TRIED]:
            with suppress(InputError):
                try:
                    listing = self.path(table)
                except UncertainPlaceError:
                    yield table, None
                    continue
                if "image" in listing.roles and listing.roles & {"text", "label"}:
                    yield table, listing

    def _split_folders(self, folder: Path) -> list[Path]:
        """The train, val and test folders, also inside the extra folders that unpacking an archive leaves."""
        for _ in range(MAX_DEPTH):
            entries = [entry for entry in os.scandir(folder) if is_wanted(entry.name)]
            inner = sorted(filter(_holds_data, (Path(entry) for entry in entries if entry.is_dir())))
            named = [splits_in(entry.name) for entry in inner]  # as by seg_train, or by val2017
            if all(len(names) == 1 for names in named) and len(set().union(*named)) > 1:
                return inner
            if any(entry.name.lower().endswith(IMAGE_SUFFIXES) for entry in entries):
                break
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

    def _split(self, folder: Path, top: Path) -> Listing:
        """Its sources are named from the `top`."""
        if table := _metadata_in(folder):
            listing = self.path(table)
        elif not (files := _data_files(folder)):
            listing = list_folder(folder, self.options, self.secondary, self.wanted, {folder: ""})
        elif is_shard(files[0]):
            raise InputError(f"{folder.parent} has a folder of shards for each split. {_ONE_SPLIT}")
        else:
            listing = _joined({file: (self.path(Path(file)), "") for file in files})
        for row in listing.rows:
            if row.content is None:
                row.content = Problem(row.lack) if row.lack else listing.locate(row.source)
            row.source = f"{folder.relative_to(top).as_posix()}/{row.source}" if row.source else ""
        return listing


def _metadata_in(folder: Path) -> Path | None:
    tables = sorted(name for name in os.listdir(folder) if name.lower() in _METADATA)
    if len(tables) > 1:
        raise InputError(f"{folder} has both {tables[0]} and {tables[1]}. Pass the one to use.")
    return folder / tables[0] if tables else None


def _lists_most(table: Listing, folder: Path, images: Listing) -> bool:
    return 2 * len(find_unused(folder, table).get(IMAGES, ())) < len(images.rows)


def _holds_data(folder: Path) -> bool:
    for parent, folders, files in os.walk(folder):
        folders[:] = filter(is_wanted, folders)
        if any(is_wanted(name) and name.lower().endswith(_DATA_SUFFIXES) for name in files):
            return True
        if any(os.path.islink(os.path.join(parent, name)) for name in folders):
            return True
    return False


def _with_splits_of_paths(listing: Listing) -> Listing:
    """One metadata file may list the images of train/ and test/."""
    folders = [row.source.replace("\\", "/").removeprefix("./").partition("/")[0] for row in listing.rows]
    is_divided = len({SPLITS.get(folder.lower()) for folder in folders} - {None}) > 1
    if is_divided and {row.split for row in listing.rows} <= {"", BLANK_SPLIT}:
        for row, folder in zip(listing.rows, folders, strict=True):
            row.split = split_named(folder)
    return listing


def _follow_inner_splits(listing: Listing, folder: Path) -> None:
    """As in cat/train/ and cat/test/."""
    parents = [row.source.rpartition("/")[0] for row in listing.rows]
    splits = {parent: {SPLITS[name] for name in parent.lower().split("/") if name in SPLITS} for parent in set(parents)}
    if len(set().union(*splits.values())) < 2 or any(row.split for row in listing.rows):
        return
    if all(len(names) == 1 for names in splits.values()):
        for row, parent in zip(listing.rows, parents, strict=True):
            row.split = min(splits[parent])
    elif listing.roles != {"image"}:
        listing.remarks.append(f"Only some images of {folder} are in folders of splits, so those are not followed.")


def _data_files(folder: Path) -> list[str]:
    """The shards, or else the Parquet files, of a folder that holds no images of its own."""
    names = sorted(filter(is_wanted, os.listdir(folder)))
    if any(name.lower().endswith(IMAGE_SUFFIXES) or name.lower() in _METADATA for name in names):
        return []
    if any((folder / name).is_dir() and not name.startswith("_") for name in names):
        return _data_files(folder / "data") if (folder / "data").is_dir() else []
    files = list(filter(is_shard, names)) or [name for name in names if name.lower().endswith(".parquet")]
    return [str(folder / name) for name in files]


def _splits_in_names(names: Sequence[str]) -> list[str]:
    """Each file's split, as in train-00000-of-00004.parquet or cc3m-validation-0000.tar, if there are several."""
    splits = []
    prefix_length = len(os.path.commonprefix([name_of(name) for name in names]).rpartition("/")[0])  # noqa: RUF071
    for name in names:
        words = splits_in(name_of(name)[prefix_length:])
        splits.append(words.pop() if len(words) == 1 else "")
    if len(set(splits) - {""}) < 2:
        return [""] * len(names)
    if is_shard(names[0]) or not all(splits):
        first, second = sorted(set(splits) - {""})[:2]
        examples = " and ".join(name_of(names[splits.index(split)]) for split in (first, second))
        raise InputError(f"{examples} belong to different splits. {_ONE_SPLIT}")
    return splits


def _joined(parts: dict[str, tuple[Listing, str]]) -> Listing:
    """Listings by their names, each with the split that all its rows belong to, if any."""
    # Advice is about the training data.
    first = min(parts.values(), key=lambda part: part[1] != "train")[0]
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
    joined = Listing(rows, roles, f"{len(parts):,} parts; {first.description}", first.hint, unit=first.unit)
    for name, (listing, _) in parts.items():
        joined.remarks.extend(listing.remarks)
        joined.files.extend(listing.files)
        for kind, files in listing.unused.items():
            joined.unused.setdefault(kind, []).extend(f"{name}/{file}" for file in files)
    return joined
