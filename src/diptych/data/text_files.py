"""Decoding of text files in the encodings that editors and spreadsheets save."""

import codecs
import re
from pathlib import Path

from diptych.errors import InputError

MAX_FILE_BYTES = 2 << 30

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Western text has lone accented letters. Runs of high bytes mean another script's code page, and a
# valid UTF-8 sequence means that the file mixes encodings.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xc3][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}")


def read_text(path: Path) -> tuple[str, str]:
    """The file's text with plain newlines, and the name of its encoding."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB. Split it.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = _detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text's encoding is unknown. Save the file as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    # Some tools add a second mark, or an end-of-file character.
    text = text.lstrip("\ufeff").rstrip("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n"), encoding.removesuffix("-sig")


def read_lines(path: Path) -> list[str]:
    """The file's lines, stripped, without the empty ones."""
    return [stripped for line in read_text(path)[0].split("\n") if (stripped := line.strip())]


def _detect_encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    start = raw[:64]
    for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if start[offset::2].count(0) > len(start) // 4 and 0 not in start[1 - offset :: 2]:
            return encoding
    try:
        raw.decode("utf-8")
    except UnicodeDecodeError:
        return "utf-8" if _NOT_WESTERN.search(raw) else "windows-1252"
    return "utf-8"
