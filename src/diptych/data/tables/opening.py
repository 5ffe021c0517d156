"""Which reader a file needs. Its content decides, since names often lie."""

from pathlib import Path

from diptych import console
from diptych.data.tables.delimited import read_delimited
from diptych.data.tables.json_files import JSON_SUFFIXES, read_json_table
from diptych.data.tables.table import HeaderScore, Table
from diptych.data.tables.workbooks import read_workbook
from diptych.data.text.files import Decoding, TextFile
from diptych.errors import InputError

_ADVICE = {
    (".xls", ".xlsb", ".ods", ".numbers"): "Save the table as .xlsx or CSV.",
    (".zip", ".7z", ".rar", ".bz2", ".xz", ".zst"): "Unpack it, and pass the folder or the table inside.",
    (".arrow", ".feather"): "Save the table as Parquet, or pass a `datasets` object from Python.",
    (".pkl", ".pickle", ".pt", ".npy"): "Diptych loads no pickles. Save the table as Parquet or CSV.",
}


def read_table(
    path: Path, header_score: HeaderScore, sheet: str | None = None, decoding: Decoding | None = None
) -> Table:
    """The header is the early row that `header_score` rates highest."""
    for suffixes, advice in _ADVICE.items():
        if path.suffix.lower() in suffixes:
            raise InputError(f"Cannot read {path}. {advice}")
    mark = _first_bytes(path)
    if mark == b"PAR1" or path.suffix.lower() == ".parquet":
        from diptych.data.tables.arrow import read_parquet  # Importing Arrow takes time and memory.

        return read_parquet(path)
    if mark == b"PK\x03\x04" or path.suffix.lower() in (".xlsx", ".xlsm"):
        return read_workbook(path, header_score, sheet)
    file = TextFile(path, decoding)
    start = next(file.pieces(), "").lstrip()
    if not start:
        raise InputError(f"{path} is empty. It needs a header and a row for each image.")
    is_json = file.suffix in JSON_SUFFIXES or start.lstrip("[ \n").startswith("{")
    table = read_json_table(file) if is_json else read_delimited(file, header_score)
    table.remarks.extend(file.remarks)
    return table


def read_side_table(path: Path, header_score: HeaderScore, decoding: Decoding | None = None) -> Table:
    """One that an option names, and whose remarks nobody else passes on."""
    table = read_table(path, header_score, decoding=decoding)
    for remark in table.remarks:
        console.warn(remark)
    return table


def _first_bytes(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4)
