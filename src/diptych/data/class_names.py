"""Readable names for labels such as `n01440764` or `3`."""

import csv
import json
import re
from collections.abc import Collection
from pathlib import Path

from diptych.data.text_files import read_lines, read_text
from diptych.errors import InputError, first_line


def read_class_names(path: Path, labels: Collection[str], may_be_foreign: bool = False) -> dict[str, str] | None:
    """Every label in the file with its name: a class without pictures is still a candidate.

    None if the file `may_be_foreign`, and has none of these labels.
    """
    names = _read_json(path) if path.suffix.lower() == ".json" else _read_lines(path, labels)
    missing = sorted(set(labels) - set(names))
    if may_be_foreign and len(missing) == len(labels):
        return None
    if missing:
        raise InputError(
            f"{path} has no name for the label '{missing[0]}' ({len(missing)} without one in all). "
            "Write a line 'LABEL name' for each class."
        )
    return names


def _read_lines(path: Path, labels: Collection[str]) -> dict[str, str]:
    lines = read_lines(path)
    entries = [_split_entry(line, labels) for line in lines]
    if all(label.isdecimal() for label in labels) and not any(key in labels and name for key, name in entries):
        return {str(number): line for number, line in enumerate(lines)}
    if entries and entries[0][0] not in labels and entries[0][1].lower().endswith(("name", "names")):
        del entries[0]  # a header
    names: dict[str, str] = {}
    for key, name in entries:
        if name and names.setdefault(key, name) != name:
            raise InputError(f"{path} gives the label '{key}' two names, '{names[key]}' and '{name}'. Keep one.")
    return names


def _split_entry(line: str, labels: Collection[str]) -> tuple[str, str]:
    splits = []
    for separator in "\t,;: ":
        key, *rest = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        if rest:
            splits.append((key.strip(), separator.join(rest)))
    # A label may itself contain a space, so a split that gives a known label beats the earliest one.
    key, name = min(splits, key=lambda split: (split[0] not in labels, len(split[0])), default=(line, ""))
    # ImageNet's lists give synonyms after a comma.
    return key, re.split(r"[,;\t]", name)[0].strip()


def _read_json(path: Path) -> dict[str, str]:
    try:
        content = json.loads(read_text(path)[0])
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}") from error
    if isinstance(content, list):
        content = {str(number): name for number, name in enumerate(content)}
    if not isinstance(content, dict) or not all(isinstance(name, str) and name.strip() for name in content.values()):
        raise InputError(f'{path} should map labels to names, as in {{"n01440764": "tench"}}, or list the names.')
    return content
