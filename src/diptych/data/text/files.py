"""Text files, gzipped or not, in the encodings that editors and spreadsheets save."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

import chardet

from diptych import console
from diptych.errors import InputError, first_line

MAX_FILE_BYTES = 4 << 30
MAX_LINE_CHARACTERS = 10_000_000

_PIECE = 1 << 20
_UNICODE = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be".split()
# What spreadsheets save. Each rarer candidate would win some short files wrongly.
_CODE_PAGES = """cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 gb18030 big5 euc-jp koi8-r
mac-roman iso8859-2""".split()
_BEYOND_ASCII = re.compile(rb"(?<![^\r\n])[^\r\n\x80-\xff]*+[\x80-\xff][^\r\n]*")  # a whole line
_LONG_ASCII = re.compile(rb"(?<![\x01-\x7f])([\x01-\x7f]{64})[\x01-\x7f]+([\x01-\x7f]{64})")
_CONTROLS = bytes([*range(1, 9), *range(14, 32)])  # A few make chardet take a short text for binary data.
_WITHOUT_CONTROLS = bytes.maketrans(_CONTROLS, b" " * len(_CONTROLS))
_RUNS_SHORTENED = 200
_LINES_COMPARED = 10_000
_CHARACTERS_SHOWN = 100
_END_OF_FILE = "\x1a"  # which some tools add


@dataclass(frozen=True)
class Decoding:
    """What `--encoding` says. A file beside the main source may be Unicode all the same."""

    encoding: str | None = None
    secondary: bool = False


def find_encoding(raw: bytes, name: object, decoding: Decoding | None) -> str:
    """`decoding` is None for a file that `--encoding` does not reach."""
    named = decoding.encoding if decoding else None
    if named and decoding and not decoding.secondary:
        return named
    # chardet tells code pages apart by the first 16 kB, which must not be spent on ASCII.
    raw = _LONG_ASCII.sub(rb"\1\2", raw.translate(_WITHOUT_CONTROLS), count=_RUNS_SHORTENED)
    candidates = [*_UNICODE, *_CODE_PAGES]
    detected = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=candidates, compat_names=False)["encoding"]
    if detected is None:
        raise InputError(f"{name} is not a text file. Save it as UTF-8 text.")
    if detected == "ascii":
        return "utf-8"
    return str(detected if is_unicode(detected) else named or detected)


def is_unicode(encoding: str) -> bool:
    return encoding in _UNICODE


def remarks_on(raw: bytes, encoding: str, name: object, decoding: Decoding | None) -> list[str]:
    """A code page can only be guessed, so the user gets a line to judge it by."""
    if is_unicode(encoding):
        return []
    lines = [match[0] for match in islice(_BEYOND_ASCII.finditer(raw), _LINES_COMPARED)]
    if not lines:
        return []
    in_utf8 = [line for line in lines if "\ufffd" not in line.decode(errors="replace")]
    if 10 * len(in_utf8) > len(lines) and not (decoding and decoding.encoding):
        odd = _excerpt(next((line for line in lines if line not in in_utf8), lines[0]), "utf-8")
        raise InputError(f"{name} mixes UTF-8 with another encoding, as in '{odd}'. Save all of it as UTF-8.")
    fix = "name its encoding with --encoding" if decoding else "save it as UTF-8"
    return [f"Reading {name} as {encoding}: '{_excerpt(lines[0], encoding)}'. If that looks wrong, {fix}."]


def decode(raw: bytes, encoding: str, name: object) -> str:
    """With plain newlines."""
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line} is not valid {encoding}. Save it as UTF-8, or name its encoding with --encoding."
        ) from error
    return _without_marks(text).replace("\r\n", "\n").replace("\r", "\n")


class TextFile:
    """A file whose encoding is known to fit throughout. It is read piece by piece, as often as needed."""

    def __init__(self, path: Path, decoding: Decoding | None = None) -> None:
        self.path = path
        raw = self._bytes()
        self.encoding = find_encoding(raw, path, decoding)
        self.remarks = remarks_on(raw, self.encoding, path, decoding)
        try:
            for _ in self.pieces():
                pass
        except UnicodeError:
            decode(raw, self.encoding, path)  # It names the line.
            raise InputError(f"{path} is not valid {self.encoding}. Name its encoding with --encoding.") from None

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    def announce(self) -> "TextFile":
        for remark in self.remarks:
            console.warn(remark)
        return self

    def pieces(self) -> Iterator[str]:
        with self._text() as file:
            for number, piece in enumerate(iter(partial(file.read, _PIECE), "")):
                yield _without_marks(piece) if number == 0 else piece.rstrip(_END_OF_FILE)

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

    def _bytes(self) -> bytes:
        with self._binary() as file:
            size = self.path.stat().st_size
            if isinstance(file, gzip.GzipFile):
                size = file.seek(MAX_FILE_BYTES + 1)  # This unpacks it up to there, and keeps nothing.
                file.rewind()
            if size > MAX_FILE_BYTES:
                raise InputError(f"{self.path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Split it.")
            return file.read(size)


def read_text(path: Path, decoding: Decoding | None = None) -> str:
    """The file's text, with plain newlines."""
    return "".join(TextFile(path, decoding).announce().pieces())


def read_lines(path: Path, decoding: Decoding | None = None) -> list[str]:
    return lines_of(read_text(path, decoding))


def lines_of(text: str) -> list[str]:
    """Stripped, without the empty ones."""
    return [stripped for line in text.split("\n") if (stripped := line.strip())]


def _excerpt(line: bytes, encoding: str) -> str:
    text = line.decode(encoding, "replace").strip()
    first = next((place for place, character in enumerate(text) if not character.isascii()), 0)
    return text[max(0, first - _CHARACTERS_SHOWN // 2) :][:_CHARACTERS_SHOWN]


def _without_marks(text: str) -> str:
    # Files that were joined end to end have several byte-order marks.
    return text.lstrip("\ufeff").rstrip(_END_OF_FILE)
