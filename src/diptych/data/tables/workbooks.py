"""Excel workbooks."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from diptych.data.tables.table import MAX_ROWS_ABOVE_HEADER, HeaderScore, Number, Record, Table, rate_header
from diptych.errors import DiptychError, InputError, first_line, require_extra, suggest

MAX_MEMBERS = 10_000
MAX_UNPACKED_BYTES = 1 << 30
_MAX_ROWS = 1 << 20  # Excel's own limit


def read_workbook(path: Path, header_score: HeaderScore, sheet: str | None) -> Table:
    with _opened(path) as book:
        if sheet is not None and sheet not in book.sheetnames:
            names = ", ".join(map(repr, book.sheetnames))
            raise InputError(f"{path} has no sheet '{sheet}'. It has {names}.{suggest(sheet, book.sheetnames)}")
        if sheet is not None:
            sheets = [book[sheet]]
        else:
            sheets = [worksheet for worksheet in book if worksheet.sheet_state == "visible"]
        headers = {}
        for worksheet in sheets:
            if rows := list(itertools.islice(_rows(worksheet), MAX_ROWS_ABOVE_HEADER)):
                headers[worksheet.title] = max(rows, key=lambda row: rate_header(row[1], row[0], header_score))
    if not headers:
        raise InputError(f"{path} is empty. It needs a header and a row for each image.")
    scores = {title: min(header_score(cells), 2) for title, (_, cells) in headers.items()}
    title, *rivals = (title for title, score in scores.items() if score == max(scores.values()))
    if rivals:
        listed = ", ".join(map(repr, [title, *rivals]))
        raise InputError(f"{path} has several sheets that could hold the table: {listed}. Choose one with --sheet.")
    header_row, columns = headers[title]

    def select(places: Sequence[int]) -> Iterator[Record]:
        with _opened(path) as book:
            for number, cells in _rows(book[title]):
                if number > header_row and cells != columns:
                    yield number, [cells[place] if place < len(cells) else "" for place in places]

    return Table(columns, select, f"Excel, sheet '{title}'", "row")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    openpyxl = require_extra("openpyxl", "xlsx")
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        # zipfile never gives more than a member's stated size, so the sum is a true bound.
        unpacked = sum(member.file_size for member in members if "/media/" not in member.filename)
        if len(members) > MAX_MEMBERS or unpacked > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{path} is over the limit of {MAX_MEMBERS:,} parts or {MAX_UNPACKED_BYTES >> 30} GiB unpacked. "
                "Save the table as CSV."
            )
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions that do not matter here
                book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                yield book
    except (DiptychError, MemoryError):
        raise
    except Exception as error:  # A damaged part surfaces as nearly any kind of error.
        raise InputError(
            f"Cannot read {path} as an Excel workbook: {first_line(error)}. Save it again, without a password."
        ) from error


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Some programs state a range that is too small.
    for number, row in enumerate(itertools.islice(sheet.iter_rows(), _MAX_ROWS), start=1):
        cells = [_as_shown(cell) for cell in row]
        if any(cells):
            yield number, cells


def _as_shown(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error, such as #N/A
        return ""
    if isinstance(value, str):
        return re.sub("_x000D_(_x000A_|\n)?|_x000A_", "\n", value).strip()  # how Excel escapes a carriage return
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float) and (digits := re.fullmatch(r"(0+)(?:\.(0+))?", cell.number_format or "")):
        decimals = len(digits[2] or "")
        return Number(f"{value:0{len(digits[0])}.{decimals}f}")  # 7 in the format 000 is 007
    if isinstance(value, float):
        return Number(int(value) if value.is_integer() else value)
    return str(value)
