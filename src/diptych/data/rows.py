"""A table or a folder as rows of picture, caption and label, before any picture is opened."""

import ast
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diptych.data.columns import assign_roles, count_known, list_columns
from diptych.data.config import DataOptions
from diptych.data.images import IMAGE_SUFFIXES
from diptych.data.tables import MAX_CELL_CHARACTERS, read_table
from diptych.data.text_files import read_lines
from diptych.errors import InputError, suggest
from diptych.options import flag

ALL_ROLES = ("image", "text", "label")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_PRINTED_LIST = re.compile(r"""\[\s*(["']).*["']\s*]""", re.DOTALL)
_STRING_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
# Some cannot be decoded here. They are listed all the same, so that they get named as skipped.
PICTURE_SUFFIXES = (*IMAGE_SUFFIXES, ".heic", ".heif", ".jxl", ".svg", ".psd", ".dng", ".cr2", ".nef", ".arw", ".dcm")


@dataclass(frozen=True, slots=True)
class Row:
    """An empty string stands for a missing value."""

    source: str  # the picture as the user wrote it
    path: Path | None
    caption: str = ""
    label: str = ""
    group: str = ""
    line: int = 0

    @property
    def place(self) -> str:
        return f" (line {self.line})" if self.line else ""


@dataclass(frozen=True)
class Listing:
    rows: list[Row]
    roles: frozenset[str]  # which of image, text, label and group the source has
    description: str
    hint: str  # what to tell a user when a role is missing


def list_rows(
    source: Path, options: DataOptions, secondary: bool = False, wanted: Collection[str] = ALL_ROLES
) -> Listing:
    """Columns that are not `wanted` are not looked for, so they cannot be ambiguous."""
    if not source.exists():
        siblings = [entry.name for entry in source.parent.iterdir()] if source.parent.is_dir() else []
        raise InputError(f"There is no file or folder at {source}.{suggest(source.name, siblings)}")
    if source.is_dir():
        tables = [table for name in ("metadata.csv", "metadata.jsonl") if (table := source / name).is_file()]
        if len(tables) > 1:
            raise InputError(f"{source} has both metadata.csv and metadata.jsonl. Pass the one to use.")
        if tables:
            return _list_table(tables[0], options, secondary, wanted)
        for name in () if secondary else ("image_column", "text_column", "label_column", "group", "images"):
            if getattr(options, name) is not None:
                raise InputError(f"{flag(name)} is for tables, and {source} is a folder.")
        return _list_folder(source)
    if source.suffix.lower() in PICTURE_SUFFIXES:
        return Listing([Row(str(source), source)], frozenset({"image"}), "one picture", "Pass a table or a folder.")
    return _list_table(source, options, secondary, wanted)


def find_pictures(folder: Path) -> Iterator[Path]:
    """Picture files below a folder in a stable order, without what operating systems leave behind."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        above = {ancestor.resolve() for ancestor in (Path(parent), *Path(parent).parents)}
        # A link to a folder above itself would be followed without end.
        folders[:] = sorted(name for name in folders if _wanted(name) and Path(parent, name).resolve() not in above)
        for name in sorted(filter(_wanted, files)):
            if name.lower().endswith(PICTURE_SUFFIXES):
                yield Path(parent, name)


def _wanted(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _list_folder(folder: Path) -> Listing:
    rows = []
    for path in find_pictures(folder):
        relative = path.relative_to(folder)
        label = _clean(relative.parts[0]) if len(relative.parts) > 1 else ""
        side_file = path.with_suffix(".txt")
        captions = read_lines(side_file) if side_file.is_file() else []
        rows += [Row(relative.as_posix(), path, _clean(caption), label) for caption in captions or [""]]
    if not rows:
        raise InputError(f"There is no picture in {folder}. Pass a folder of pictures, or a table that lists them.")
    hint = "Put a .txt caption beside each picture, or sort the pictures into a folder for each class."
    if any(row.caption for row in rows):
        rows = [Row(row.source, row.path, row.caption) for row in rows]
        return Listing(rows, frozenset({"image", "text"}), "pictures with .txt captions", hint)
    labels = {row.label.lower() for row in rows} - {""}
    if labels and labels <= _SPLIT_NAMES:
        hint = "Its folders are parts of a split, not classes. Pass one of them, and another as --val or --test."
    elif len(labels) > 1:
        return Listing(rows, frozenset({"image", "label"}), "a folder for each class", hint)
    return Listing([Row(row.source, row.path) for row in rows], frozenset({"image"}), "a folder of pictures", hint)


def _list_table(path: Path, options: DataOptions, secondary: bool, wanted: Collection[str]) -> Listing:
    table = read_table(path, lambda columns: count_known(columns, options))
    roles = assign_roles(table.columns, options, path, secondary, wanted)
    if options.images is not None and not options.images.is_dir():
        raise InputError(f"There is no folder at {options.images} (--images).")
    roots = [root for root in (options.images, path.parent) if root is not None]
    if secondary:
        roots.reverse()  # Its 1.jpg is not the training data's 1.jpg.
    located: dict[str, Path | None] = {"": None}
    rows = []
    for line, cells in table.records:
        values = {role: _cell_values(cells[place], f"{path}, line {line}") for role, place in roles.items()}
        sources, captions, labels, groups = (values.get(role, [""]) for role in ("image", "text", "label", "group"))
        if len(sources) > 1 or len(groups) > 1:
            raise InputError(f"{path}, line {line} has a list of pictures or groups. Give each its own row.")
        if sources[0] not in located:
            located[sources[0]] = _locate(sources[0], roots)
        # Captions and labels are independent of each other, so lists are not multiplied out.
        for place in range(max(len(captions), len(labels))):
            caption, label = captions[place % len(captions)], labels[place % len(labels)]
            rows.append(Row(sources[0], located[sources[0]], _clean(caption), _clean(label), _clean(groups[0]), line))
    used = ", ".join(f"{role} column '{table.columns[place]}'" for role, place in roles.items())
    hint = f"{list_columns(table.columns)} Name them with --image-column and --text-column or --label-column."
    return Listing(rows, frozenset(roles), f"{table.description}; {used}", hint)


def _cell_values(cell: Any, where: str) -> list[str]:
    if isinstance(cell, str) and len(cell) <= MAX_CELL_CHARACTERS and _PRINTED_LIST.fullmatch(cell.strip()):
        cell = _strings_in(cell) or cell
    values = []
    for value in cell if isinstance(cell, list) else [cell]:
        if isinstance(value, list | dict):
            raise InputError(f"{where} has a nested value where text is expected. Use a string or a list of strings.")
        text = "" if value is None else str(value).lower() if isinstance(value, bool) else value.strip()
        if len(text) > MAX_CELL_CHARACTERS:
            raise InputError(f"{where} has a cell over the limit of {MAX_CELL_CHARACTERS:,} characters.")
        if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
            raise InputError(f"{where} has half of a surrogate pair, which is not text. Remove or complete it.")
        values.append(text)
    return values or [""]


def _strings_in(cell: str) -> list[str]:
    """The strings of a list that pandas or NumPy printed into a cell; nothing if it is anything else."""
    literals = _STRING_LITERAL.findall(cell)
    if _STRING_LITERAL.sub("", cell).strip()[1:-1].strip(", \n"):
        return []
    try:
        return [ast.literal_eval(literal) for literal in literals]
    except (SyntaxError, ValueError):
        return []


def _locate(source: str, roots: list[Path]) -> Path:
    # Tables made on Windows have backslashes, and macOS stores accents apart from their letters.
    slashed = source.replace("\\", "/")
    spellings = dict.fromkeys([source, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))])
    candidates = [root / name for root in roots for name in spellings]
    return candidates[0] if len(candidates) == 1 else next(filter(os.path.exists, candidates), candidates[0])


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())
