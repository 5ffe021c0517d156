"""CSV, TSV and the Flickr token file."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from diptych.data.media.images import MEDIA_SUFFIXES
from diptych.data.tables.table import (
    MAX_CELL_CHARACTERS,
    MAX_ROWS_ABOVE_HEADER,
    HeaderScore,
    Record,
    Table,
    rate_header,
)
from diptych.data.text.files import TextFile
from diptych.data.text.prose import is_data
from diptych.errors import InputError

_SEPARATORS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar"}
_ESCAPED_CELL = re.compile(r'"[^"]*(?:""[^"]*)+"')
_TOKEN_LINE = re.compile(r"([^\t#]+)#(?:\w+#)?\d+(?:[\t ](.*))?")  # 1000.jpg#0, a tab, and a caption


def read_delimited(file: TextFile, header_score: HeaderScore) -> Table:
    first_lines = [line[:MAX_CELL_CHARACTERS] for line in itertools.islice(file.lines(), 20 * MAX_ROWS_ABOVE_HEADER)]
    first = _TOKEN_LINE.fullmatch(next(filter(None, map(str.strip, first_lines)), ""))
    if first and first[1].lower().endswith(MEDIA_SUFFIXES):
        description = f"Flickr token file, {file.encoding}"
        return Table(["image", "caption"], lambda places: _token_records(file, places), description)
    separator, header_line, columns = _find_header(first_lines, header_score)
    description = f"{_SEPARATORS[separator]}-separated, {file.encoding}"
    if not header_score(columns) and (unnamed := _without_header(first_lines)):
        separator, header_line, columns = unnamed
        description = f"{_SEPARATORS[separator]}-separated, {file.encoding}, no header"
    # What stands under a trailing separator of the header is the rest of an unquoted caption.
    header = columns
    columns = list(itertools.dropwhile(lambda name: not name, columns[::-1]))[::-1] or columns

    remarks: list[str] = []

    def select(places: Sequence[int]) -> Iterator[Record]:
        for line, cells in _records_of(file, separator):
            if _could_be_rows(cells, separator, len(header)):
                _check_quotes(cells, separator, f"{file.path}, line {line}", remarks)
            # Files that were joined end to end repeat their header.
            if line <= header_line or (cells[0].strip() == columns[0] and [cell.strip() for cell in cells] == header):
                continue
            if len(cells) != len(columns):
                if any(cell.strip() for cell in cells[len(columns) :]):
                    raise InputError(
                        f"{file.path}, line {line}: {len(cells)} cells under a header of {len(columns)}. "
                        f"Put double quotes around text that contains a {_SEPARATORS[separator]}."
                    )
                cells += [""] * (len(columns) - len(cells))
            yield line, [cells[place] for place in places]

    return Table(columns, select, description, remarks=remarks)


def _could_be_rows(cells: list[str], separator: str, width: int) -> bool:
    """Whether a record's first and last line would each be a whole row, if its quotes were plain text."""
    lines = separator.join(cells).split("\n")
    return width > 1 and len(lines) > 1 and min(lines[0].count(separator), lines[-1].count(separator)) >= width - 1


def _check_quotes(cells: list[str], separator: str, place: str, remarks: list[str]) -> None:
    """CSV has one meaning for a quote. In tab-separated files it is plain text as often as not."""
    fix = "If the quote is a part of the text, double it, and put quotes around its cell."
    if separator == "\t":
        raise InputError(
            f"{place} opens a quote that closes on a later line, so those lines could be one row or several. {fix} "
            "If they are one row, save the table as CSV."
        )
    last = separator.join(cells).rpartition("\n")[2]
    has_image = any(cell.lower().endswith(MEDIA_SUFFIXES) for cell in last.split(separator))
    if has_image and not any("quoted cell" in remark for remark in remarks):
        remarks.append(f"{place} has a quoted cell whose lines look like rows. It is read as one cell. {fix}")


def _token_records(file: TextFile, places: Sequence[int]) -> Iterator[Record]:
    for number, line in enumerate(map(str.strip, file.lines()), start=1):
        if match := _TOKEN_LINE.fullmatch(line):
            yield number, [match[place + 1] for place in places]
        elif line:
            raise InputError(f"{file.path}, line {number} is not like the others: NAME#NUMBER, a tab, and a caption.")


def _early_rows(first_lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    rows = []
    try:
        for line, cells in itertools.islice(_records(first_lines, separator, strict=False), MAX_ROWS_ABOVE_HEADER):
            if not cells[0].lower().startswith("sep="):
                rows.append((line, [cell.strip() for cell in cells]))
    except _BadRecordError:
        pass  # If this is the right separator, the full reading names the place.
    return rows


def _find_header(first_lines: list[str], score: HeaderScore) -> tuple[str, int, list[str]]:
    candidates = [(separator, *row) for separator in _SEPARATORS for row in _early_rows(first_lines, separator)]
    return max(candidates, key=lambda candidate: rate_header(candidate[2], candidate[1], score), default=(",", 1, [""]))


def _without_header(first_lines: list[str]) -> tuple[str, int, list[str]] | None:
    """If the first row is data already: its separator, the line above it, and names that follow from its cells."""
    for separator in ("\t", ";", "|", ","):
        rows = _early_rows(first_lines, separator)
        cells = rows[0][1] if rows else []
        is_image = [cell.lower().endswith(MEDIA_SUFFIXES) or cell.startswith(("http://", "https://")) for cell in cells]
        if sum(is_image) == 1 and (len(cells) > 1 or separator == ","):
            has_caption = len(cells) == 2 and not is_data(cells[is_image.index(False)])
            others = ("caption" if has_caption else str(place + 1) for place in range(len(cells)))
            names = ["image" if holds_image else other for holds_image, other in zip(is_image, others, strict=True)]
            return separator, rows[0][0] - 1, names
    return None


def _records_of(file: TextFile, separator: str) -> Iterator[tuple[int, list[str]]]:
    try:
        if separator == "\t":
            for _ in _records(file.lines(), separator, strict=True):
                pass
    except _BadRecordError as error:
        yield from _unquoted_records(file, error.args[0])
        return
    try:
        yield from _records(file.lines(), separator, strict=True)
    except _BadRecordError as error:
        raise InputError(
            f"{file.path}, line {error.args[0]}: {error.args[1]}. Close the cell's quotes, double any quote inside "
            f"it, and keep it under {MAX_CELL_CHARACTERS:,} characters."
        ) from error


def _unquoted_records(file: TextFile, stray_line: int) -> Iterator[tuple[int, list[str]]]:
    """Most programs that write tab-separated files do not escape quotes."""
    for number, line in enumerate(file.lines(), start=1):
        cells = line.rstrip("\n").split("\t")
        if '""' in line and any(map(_ESCAPED_CELL.fullmatch, cells)):
            raise InputError(
                f"{file.path} escapes its quotes in line {number}, but not in line {stray_line}. Double the quote "
                "there, and put quotes around its cell."
            )
        if line.strip():
            yield number, cells


class _BadRecordError(Exception):
    """Holds the record's first line and the cause."""


def _records(lines: Iterable[str], separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _BadRecordError(line, str(error)) from error
