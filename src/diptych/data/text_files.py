"""Decoding of text files in the encodings that editors and spreadsheets save, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from diptych.errors import InputError, first_line

MAX_FILE_BYTES = 4 << 30
MAX_LINE_CHARACTERS = 10_000_000

_PIECE = 1 << 20
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# Western text has lone accented letters. Runs of high bytes mean another script's code page, and a
# valid UTF-8 sequence means that the file mixes encodings.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xc3][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}")

Pieces = Callable[[], Iterator[bytes]]


class TextFile:
    """A file whose encoding is known to fit throughout. It is read piece by piece, as often as needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.encoding = _find_encoding(self._byte_pieces, path)

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    def pieces(self) -> Iterator[str]:
        with self._text() as file:
            for number, piece in enumerate(iter(partial(file.read, _PIECE), "")):
                yield _without_marks(piece) if number == 0 else piece.rstrip("\x1a")

    def lines(self) -> Iterator[str]:
        """Each with a plain newline at its end."""
        with self._text() as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), start=1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{self.path}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters."
                    )
                yield _without_marks(line)

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        with self._binary() as file:
            yield io.TextIOWrapper(file, self.encoding)

    @contextmanager
    def _binary(self) -> Iterator[io.BufferedReader | gzip.GzipFile]:
        try:
            if not self.path.is_file() and self.path.exists():
                raise InputError(f"{self.path} is not a regular file. Save its content to one.")
            with self.path.open("rb") as file:
                yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(
                f"Cannot read {self.path}: {getattr(error, 'strerror', None) or first_line(error)}."
            ) from error

    def _byte_pieces(self) -> Iterator[bytes]:
        with self._binary() as file:
            while piece := file.read(_PIECE):
                if max(file.tell(), self.path.stat().st_size) > MAX_FILE_BYTES:
                    raise InputError(f"{self.path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Split it.")
                yield piece


def read_text(path: Path) -> str:
    """The file's text, with plain newlines."""
    return "".join(TextFile(path).pieces())


def read_lines(path: Path) -> list[str]:
    """The file's lines, stripped, without the empty ones."""
    return [stripped for line in read_text(path).split("\n") if (stripped := line.strip())]


def decode_text(raw: bytes, name: str) -> str:
    text = raw.decode(_find_encoding(lambda: iter([raw]), name))
    return _without_marks(text).replace("\r\n", "\n").replace("\r", "\n")


def _without_marks(text: str) -> str:
    # Files that were joined end to end have several byte-order marks, and some tools add an end-of-file character.
    return text.lstrip("\ufeff").rstrip("\x1a")


def _find_encoding(pieces: Pieces, name: object) -> str:
    start = next(pieces(), b"")[:64]
    certain = next((encoding for mark, encoding in _MARKS if start.startswith(mark)), None)
    for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if start[offset::2].count(0) > len(start) // 4 and 0 not in start[1 - offset :: 2]:
            certain = certain or encoding
    line = _first_bad_line(pieces, certain or "utf-8", name)
    if line is None:
        return certain or "utf-8"
    is_western = certain is None and not any(map(_NOT_WESTERN.search, pieces()))
    if is_western and _first_bad_line(pieces, "windows-1252", name) is None:
        return "windows-1252"
    raise InputError(f"{name}, line {line}: the text's encoding is unknown. Save the file as UTF-8.")


def _first_bad_line(pieces: Pieces, encoding: str, name: object) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for piece in pieces():
            if not encoding.startswith(("utf-16", "utf-32")) and b"\0" in piece:
                raise InputError(f"{name} is not a text file. Save it as UTF-8 text.")
            line += decoder.decode(piece).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None
