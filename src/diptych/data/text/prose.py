"""Telling words that describe an image from the numbers and markup that tools write."""

import json
import re

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_BETWEEN_VALUES = re.compile(r"[\s,;|()\[\]]+")
_RECORD = re.compile(r"""[\s\[]*\{\s*["'][^"'\n]*["']\s*:""")  # in JSON Lines, or as Python prints it
_TAG = re.compile(r"<[?!]?\w.*>", re.DOTALL)
# Settings, checksums, addresses and code.
_NOT_IN_PROSE = re.compile(r"[=<>{}\[\]\\]|://|[0-9a-f]{16}|^\s*[\w-]+:\s|^\s*[#;]|\d\d:\d\d:\d\d", re.I | re.M)


def is_data(text: str) -> bool:
    """Numbers, a record that is mostly numbers, JSON or XML."""
    values = [value for value in _BETWEEN_VALUES.split(text[:2000]) if value]
    numbers = sum(_NUMBER.fullmatch(value) is not None for value in values)
    if numbers and (numbers == len(values) or numbers >= max(4, 0.7 * len(values))):
        return True
    return bool(json_in(text) or _RECORD.match(text)) or _TAG.fullmatch(text.strip()) is not None


def is_prose(text: str) -> bool:
    """Beyond doubt. Scripts without spaces have no words to count."""
    letters = sum(map(str.isalpha, text))
    has_words = len(text.split()) > 1 or not text.isascii()
    return has_words and 2 * letters > len(text) and not _NOT_IN_PROSE.search(text) and not is_data(text)


def json_in(text: str) -> dict[str, object] | list[object] | None:
    """The object or the list that a text is, unless that is empty."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.loads(text) or None
    except (ValueError, RecursionError):
        return None
