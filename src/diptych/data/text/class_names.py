"""Readable names for labels such as `n01440764` or `3`."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from diptych.data.tables.opening import read_table
from diptych.data.tables.table import MAX_ROWS_ABOVE_HEADER, Table
from diptych.data.text.files import Decoding, read_lines, read_text
from diptych.errors import InputError, first_line

_HEADER_WORD = re.compile(r"(class|label|category|display)?[ _]?(id|index|name|wnid|synset|code|folder)?(?<=.)", re.I)
_GAP = re.compile(r"\s*[,;:|]\s*|\s+")


def read_class_names(
    path: Path, labels: Collection[str], may_be_foreign: bool = False, decoding: Decoding | None = None
) -> dict[str, str] | None:
    """Every label in the file with its name: a class without images is still a candidate.

    None if the file `may_be_foreign`, and has none of these labels.
    """
    names = _read_json(path, decoding) if path.suffix.lower() == ".json" else _read_entries(path, labels, decoding)
    missing = sorted(set(labels) - set(names))
    if may_be_foreign and len(missing) == len(labels):
        return None
    if missing:
        raise InputError(
            f"{path} has no name for the label '{missing[0]}' ({len(missing)} without one in all). "
            "Write a line 'LABEL name' for each class."
        )
    return names


def _read_entries(path: Path, labels: Collection[str], decoding: Decoding | None) -> dict[str, str]:
    lines = read_lines(path, decoding)
    if any(_header_score(re.split(r"[,;|\t]", line)) > 1 for line in lines[:MAX_ROWS_ABOVE_HEADER]):
        entries = _table_entries(read_table(path, _header_score, decoding=decoding), labels)
    else:
        entries = [_split_entry(line, labels) for line in lines]
        if all(label.isdecimal() for label in labels) and not any(key in labels and name for key, name in entries):
            return {str(number): line for number, line in enumerate(lines)}
    names: dict[str, str] = {}
    for key, synonyms in entries:
        name = " ".join(synonyms.split(", ")[0].split())  # ImageNet's lists give synonyms after a comma.
        if name and names.setdefault(key, name) != name:
            raise InputError(f"{path} gives the label '{key}' two names, '{names[key]}' and '{name}'. Keep one.")
    return names


def _header_score(columns: Sequence[str]) -> int:
    return sum(bool(_HEADER_WORD.fullmatch(column.strip(' "'))) for column in columns)


def _table_entries(table: Table, labels: Collection[str]) -> list[tuple[str, str]]:
    """The labels are in the column that has most of them, and the names in the other known one."""
    known = [place for place, column in enumerate(table.columns) if _header_score([column])]
    rows = [cells for _, cells in table.select(range(len(table.columns)))]
    key = max(known, key=lambda place: sum(cells[place].strip() in labels for cells in rows))
    name = max(set(known) - {key}, key=lambda place: ("name" in table.columns[place].lower(), place))
    return [(cells[key].strip(), cells[name]) for cells in rows]


def _split_entry(line: str, labels: Collection[str]) -> tuple[str, str]:
    splits = [(line[: gap.start()].strip('"'), line[gap.end() :].strip('"')) for gap in _GAP.finditer(line[:500])]
    # A label may itself contain a space, so a split that gives a known label beats the first one.
    return next((split for split in splits if split[0] in labels), splits[0] if splits else (line, ""))


def _read_json(path: Path, decoding: Decoding | None) -> dict[str, str]:
    try:
        content = json.loads(read_text(path, decoding))
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}") from error
    if isinstance(content, list):
        content = {str(number): name for number, name in enumerate(content)}
    if not isinstance(content, dict) or not all(isinstance(name, str) and name.strip() for name in content.values()):
        raise InputError(f'{path} should map labels to names, as in {{"n01440764": "tench"}}, or list the names.')
    return content
