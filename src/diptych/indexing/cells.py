"""What a column's cells mean: numbers, dates, truth values or text, as spreadsheets write them.

A cell such as 1,250 or 01/02/2020 can be read in two ways, so each column of a source is settled as a whole.
"""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from diptych.data.rows import clean
from diptych.data.tables.table import Number

NUMBER = "number"
DATE = "date"
BOOLEAN = "boolean"
TEXT = "text"
AMBIGUOUS = "ambiguous"
EMPTY = ""
POINT = "point"
COMMA = "comma"
DAY_FIRST = "day first"
MONTH_FIRST = "month first"
_STYLES = {NUMBER: {POINT, COMMA}, DATE: {DAY_FIRST, MONTH_FIRST}, BOOLEAN: {""}}
_LOCALES = {POINT: ("en", "en_IN"), COMMA: ("de",)}
_EXACT_WHOLE = 2**53
_MISSING = {"-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "none"}
# As Excel writes them in several languages.
_TRUTHS = dict.fromkeys("true yes y wahr vrai verdadero verdadeiro vero waar prawda истина".split(), 1.0)
_TRUTHS |= dict.fromkeys("false no n falsch faux falso onwaar fałsz ложь".split(), 0.0)
_CURRENCY = r"[A-Z]{0,2}[^\w\s.,+()'’/:#-]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|CZK|BRL|zł|Kč|kr\.?"
_DIGITS = r"[+-]?[.,]?\d[\d.,\s'’]*?(?:[eE][+-]?\d+)?"
_AMOUNT = re.compile(rf"(?P<sign>[+-]?)(?P<before>{_CURRENCY})?\s?(?P<digits>{_DIGITS})\s?(?P<after>{_CURRENCY})?")
_SPACED_GROUP = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
_TIME = r"(?:[,\sT]+\d{1,2}:\d\d.{0,20})?"
_YEAR_FIRST = re.compile(rf"(\d{{4}})([-/.:])(\d{{1,2}})\2(\d{{1,2}})({_TIME})")  # with colons in EXIF
_YEAR_LAST = re.compile(rf"(\d{{1,2}})([-/.]) ?(\d{{1,2}})\2 ?(\d{{4}}|\d\d)({_TIME})")
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_MONTH_NAME = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WITH_MONTH_NAME = re.compile(rf"(?:{_DAY}[ -]{_MONTH_NAME}|{_MONTH_NAME}\.? {_DAY})[., -]+(?:\d\d){{1,2}}{_TIME}")
_MONTH = re.compile(r"\d{4}-(0[1-9]|1[0-2])")


class Readings(NamedTuple):
    kind: str
    values: Mapping[str, float]  # by the styles in which the text is valid; a date's are in seconds
    unit: str = ""


class Typed(NamedTuple):
    """A cell as it is stored, with its `Form` as text."""

    form: str
    value: float | None = None


class Form(NamedTuple):
    kind: str
    style: str = ""  # if the cell's column has shown one; for an ambiguous cell, its kind
    unit: str = ""

    @classmethod
    def parse(cls, form: str) -> "Form":
        return cls(*form.split(":", 2))


class _Key(NamedTuple):
    text: str
    is_number: bool  # by its file's own account
    is_list: bool


def texts_in(cell: Any) -> list[str]:
    if isinstance(cell, list):
        return [text for item in cell for text in texts_in(item)]
    if cell is None:
        return []
    text = cell.strip() if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return [clean(text).encode(errors="replace").decode()] if text else []


def type_cells(cells: Sequence[Any], known_forms: Iterable[str] = ()) -> list[Typed]:
    """One source's column. `known_forms` are those of the rows that it continues, and settle what it leaves open."""
    keys = list(map(_key, cells))
    readings = {key: None if key.is_list else read(key.text, key.is_number) for key in set(keys)}
    stated = [readings[key] for key in keys if key.text and key.text.casefold() not in _MISSING]
    kinds = Counter(reading.kind for reading in stated if reading)
    kind = next((kind for kind, count in kinds.most_common(1) if 2 * count >= len(stated)), TEXT)
    of_kind = {key: reading for key, reading in readings.items() if reading and reading.kind == kind}
    styles = _styles(kind, of_kind.values(), map(Form.parse, known_forms))
    typed = {key: _typed(key.text, of_kind.get(key), styles) for key in readings}
    return [typed[key] for key in keys]


def read(text: str, is_number: bool = False) -> Readings | None:
    """Every way to read a text as something else than text."""
    if is_number:
        with suppress(ValueError):
            return Readings(NUMBER, dict.fromkeys(_STYLES[NUMBER], float(text))) if math.isfinite(float(text)) else None
    text = unicodedata.normalize("NFKC", text)  # East Asian keyboards type digits at full width.
    if text.casefold() in _TRUTHS:
        return Readings(BOOLEAN, {"": _TRUTHS[text.casefold()]})
    return (_as_date(text) or _as_number(text)) if len(text) < 64 else None


def seconds_of(moment: datetime) -> float:
    """By the clock as it is written, whatever its zone."""
    return moment.replace(tzinfo=UTC).timestamp()


def _key(cell: Any) -> _Key:
    texts = texts_in(cell)
    return _Key(" ".join(texts), isinstance(cell, Number | float), len(texts) > 1)


def _styles(kind: str, readings: Collection[Readings], known: Iterable[Form]) -> set[str]:
    """Those that fit every cell. If none does, each cell stands alone."""
    fitting = _STYLES.get(kind, set()).intersection(*(reading.values for reading in readings))
    return fitting & {form.style for form in known if form.kind == kind} or fitting


def _typed(text: str, readings: Readings | None, styles: set[str]) -> Typed:
    if readings is None:
        return Typed(TEXT if text else EMPTY)
    values = {value for style, value in readings.values.items() if style in styles or not styles}
    if len(values) > 1:
        return Typed(f"{AMBIGUOUS}:{readings.kind}")
    settled_style = min(styles) if len(styles) == 1 else ""
    return Typed(f"{readings.kind}:{settled_style}:{readings.unit}", values.pop())


def _as_number(text: str) -> Readings | None:
    from babel.numbers import NumberFormatError, parse_decimal

    if text.isascii() and text.isdigit():
        # A long whole number is a name, which rounding would mix up with others.
        return Readings(NUMBER, dict.fromkeys(_STYLES[NUMBER], float(text))) if int(text) < _EXACT_WHOLE else None
    is_debt = text.startswith("(") and text.endswith(")")  # as accountants write it
    amount = text[1:-1] if is_debt else text
    match = _AMOUNT.fullmatch(amount.replace("−", "-"))
    if not match:
        return None
    unit = match["before"] or match["after"] or ""
    if unit and not (unit[-1].isalpha() or unit[-1] in "%." or unicodedata.category(unit[-1]) == "Sc"):
        return None
    digits = _SPACED_GROUP.sub("", match["digits"])
    sign = -1 if is_debt or match["sign"] == "-" else 1
    values = {}
    for style, locales in _LOCALES.items():
        for locale in locales:
            with suppress(NumberFormatError):
                values[style] = sign * float(parse_decimal(digits, locale, strict=True))
                break
    return Readings(NUMBER, values, unit) if values and all(map(math.isfinite, values.values())) else None


def _as_date(text: str) -> Readings | None:
    if match := _YEAR_FIRST.fullmatch(text):
        spellings = dict.fromkeys(_STYLES[DATE], f"{match[1]}-{match[3]:0>2}-{match[4]:0>2}{match[5]}")
    elif match := _YEAR_LAST.fullmatch(text):
        # As spreadsheets read two digits.
        year = match[4] if len(match[4]) == 4 else f"{20 if int(match[4]) < 30 else 19}{match[4]}"
        spellings = {DAY_FIRST: f"{year}-{match[3]:0>2}-{match[1]:0>2}{match[5]}"}
        if match[2] != ".":  # No country writes the month first with points.
            spellings[MONTH_FIRST] = f"{year}-{match[1]:0>2}-{match[3]:0>2}{match[5]}"
    elif _MONTH.fullmatch(text) or _WITH_MONTH_NAME.fullmatch(text):
        spellings = dict.fromkeys(_STYLES[DATE], f"{text}-01" if text[:4].isdigit() else text)
    else:
        return None
    moments = {spelling: _moment(spelling) for spelling in set(spellings.values())}
    values = {style: seconds_of(moment) for style, spelling in spellings.items() if (moment := moments[spelling])}
    return Readings(DATE, values) if values else None


def _moment(text: str) -> datetime | None:
    from dateutil.parser import parse

    with suppress(ValueError):
        return datetime.fromisoformat(text)
    with suppress(ValueError, OverflowError):
        return parse(text, ignoretz=True)  # for months' names, and times such as 3:05 PM
    return None
