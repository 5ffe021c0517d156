"""Any source as rows of image, caption and label, before any image is opened."""

import ast
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diptych.data.details import NO_DETAILS, Details
from diptych.data.media.extents import Extent
from diptych.data.tables.table import MAX_CELL_CHARACTERS
from diptych.errors import InputError

ALL_ROLES = ("image", "text", "label")
SPLITS = {"train": "train", "training": "train", "restval": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
BLANK_SPLIT = "(blank)"
Unused = dict[str, list[str]]  # a folder's files that play no part, by kind

_PRINTED_LIST = re.compile(r"""\[\s*(["']).*["']\s*]""", re.DOTALL)
_STRING_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Problem:
    """Stands in for the image of a row that is known to be unusable."""

    reason: str


@dataclass(slots=True)
class Row:
    """An empty string stands for a missing value."""

    source: str  # the image as the user wrote it
    caption: str = ""
    label: str = ""
    group: str = ""
    split: str = ""  # train, val or test, where the source says
    line: int = 0
    content: Path | Extent | bytes | Problem | None = None  # None if `source` is still to be looked for
    origin: str = ""  # the key of the image that `pack` made this one from
    details: Details = NO_DETAILS
    cells: Mapping[str, Any] | None = None  # of all the other columns, for an index
    by: str = ""  # its cell in the column that `eval --by` names

    @property
    def lack(self) -> str:
        """Why there is no image to open, where the row alone shows that."""
        if isinstance(self.content, Problem):
            return self.content.reason
        if self.content is None and self.source.startswith(("http://", "https://")):
            return "a web address; download the images first, for example with img2dataset"
        return "no image is named" if self.content is None and not self.source else ""


@dataclass(frozen=True)
class Listing:
    rows: list[Row]
    roles: frozenset[str]  # which of image, text, label and group the source has
    description: str
    hint: str  # what to tell a user when a role is missing
    locate: Callable[[str], Path] = Path
    unit: str = "line"  # what `Row.line` counts
    remarks: list[str] = field(default_factory=list)  # what was inferred, which every command says
    files: list[Path] = field(default_factory=list)  # that were read, apart from the images
    unused: Unused = field(default_factory=dict)

    def place_of(self, row: Row) -> str:
        return f" ({self.unit} {row.line})" if row.line else ""


class BadCellError(ValueError):
    """Its message completes a sentence that starts with the place."""


def split_named(cell: str) -> str:
    """An odd value stays as it is written, to be refused by whatever would follow the split."""
    return SPLITS.get(cell.strip().lower(), cell.strip() or BLANK_SPLIT)


def splits_in(name: str) -> set[str]:
    """The splits that the words of a file's or a folder's name stand for."""
    return {SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLITS}


def splits_among(rows: Iterable[tuple[str, str]], name: str) -> set[str]:
    """From each row's split and its image or sentence. One part alone is no division."""
    examples = {split: example for split, example in rows if split}
    if len(examples) > 1 and (odd := sorted(examples.keys() - SPLITS.values())):
        value = "blank" if odd[0] == BLANK_SPLIT else f"'{odd[0][:40]}'"
        raise InputError(
            f"In {name}, the split of {examples[odd[0]][:200]} is {value}. Make every row's train, val or test. "
            "To have a part held out for you instead, rename or remove the split column."
        )
    return set(examples) if len(examples) > 1 else set()


def cell_texts(cell: Any) -> list[str]:
    """The one or more texts in a cell."""
    if type(cell) is str and cell.isascii() and "[" not in cell and len(cell) <= MAX_CELL_CHARACTERS:
        return [cell.strip()]  # nearly every cell
    if isinstance(cell, str) and len(cell) <= MAX_CELL_CHARACTERS and _PRINTED_LIST.fullmatch(cell.strip()):
        cell = _strings_in(cell) or cell
    return [_text(value) for value in (cell if isinstance(cell, list) else [cell])] or [""]


def paired(captions: list[str], labels: list[str]) -> Iterator[tuple[str, str]]:
    """Captions and labels are independent of each other, so lists are not multiplied out."""
    for place in range(max(len(captions), len(labels))):
        yield clean(captions[place % len(captions)]), sys.intern(clean(labels[place % len(labels)]))


def clean(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise BadCellError("has a nested value where text is expected. Use a string or a list of strings")
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError as error:
            raise BadCellError("has bytes that are not UTF-8 where text is expected") from error
    # pandas turns a column of whole numbers into floats if any is missing, and the missing ones into NaN.
    if isinstance(value, float) and math.isnan(value):
        value = None
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool):
        value = str(value).lower()
    text = "" if value is None else str(value).strip()
    if len(text) > MAX_CELL_CHARACTERS:
        raise BadCellError(f"has a cell over the limit of {MAX_CELL_CHARACTERS:,} characters")
    if _SURROGATE.search(text):
        raise BadCellError("has half of a surrogate pair, which is not text. Remove or complete it")
    return text


def _strings_in(cell: str) -> list[str]:
    """The strings of a list that pandas or NumPy printed into a cell; nothing if it is anything else."""
    literals = _STRING_LITERAL.findall(cell)
    if _STRING_LITERAL.sub("", cell).strip()[1:-1].strip(", \n"):
        return []
    try:
        # JSON writes an emoji as two halves, which Python's own literals leave apart.
        texts = (ast.literal_eval(literal).encode("utf-16", "surrogatepass") for literal in literals)
        return [text.decode("utf-16", "surrogatepass") for text in texts]
    except (SyntaxError, ValueError):
        return []
