"""Conditions as SQL, by the kind of their column. Names and values reach the database only as data."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from diptych.errors import InputError
from diptych.files import digest
from diptych.indexing import cells
from diptych.indexing.cells import AMBIGUOUS, BOOLEAN, DATE, EMPTY, NUMBER, TEXT, Form
from diptych.indexing.conditions import Condition, parse_where

MOST_CONDITIONS = 100
MOST_VALUES = 1000
_DAY_SECONDS = 86_400
_PLURALS = {NUMBER: "numbers", DATE: "dates", BOOLEAN: "true and false"}
_PLAINLY = {NUMBER: "1250.5", DATE: "2020-06-30", BOOLEAN: "true"}
_UNCLEAR = {
    NUMBER: "1,250 may be a thousand and more, or one and a quarter",
    DATE: "01/02/2020 may be in January or in February",
}


class StoredNames(NamedTuple):
    """Each of the user's columns is stored as three. LanceDB refuses some names, and others are its own."""

    texts: str
    number: str
    form: str

    @classmethod
    def of(cls, column: str) -> "StoredNames":
        return cls(*(f"{part}_{digest(column)[:16]}" for part in cls._fields))


def as_sql(where: Sequence[str], forms: Mapping[str, Sequence[str]]) -> str | None:
    """All must hold. `forms` are those that each column's cells have."""
    parsed = [parse_where(written, list(forms)) for written in where[: MOST_CONDITIONS + 1]]
    conditions = [condition for alternatives in parsed for joined in alternatives for condition in joined]
    if len(conditions) > MOST_CONDITIONS or sum(len(condition.values) for condition in conditions) > MOST_VALUES:
        raise InputError(f"There are over {MOST_CONDITIONS} conditions or {MOST_VALUES:,} values in --where.")

    def all_of(joined: list[Condition]) -> str:
        return " AND ".join(
            f"({_Column(condition.column, forms[condition.column]).sql(condition)})" for condition in joined
        )

    return " AND ".join(f"({' OR '.join(map(all_of, alternatives))})" for alternatives in parsed) or None


class _Column:
    def __init__(self, name: str, forms: Sequence[str]) -> None:
        self.name = name
        self.stored = StoredNames.of(name)
        self.forms = [Form.parse(form) for form in forms if form != EMPTY]
        self.kinds = {form.kind for form in self.forms}

    def sql(self, condition: Condition) -> str:
        operator = condition.operator
        value = condition.values[0]
        if operator == "~":
            return f"strpos(lower(array_to_string({self.stored.texts}, '\n')), lower({_literal(value)})) > 0"
        if operator in ("=", "!="):
            equal = _any_of([self._equal(member) for member in condition.values])
            return equal if operator == "=" else f"({equal}) IS NOT TRUE"
        kind = self._kind()
        if kind not in (NUMBER, DATE):
            holds = "nothing" if not self.kinds else _PLURALS.get(kind, "text")
            raise InputError(f"The column '{self.name}' holds {holds}, so {operator} makes no sense. Use =, in or ~.")
        first, last = self._stretch(value, kind)
        return f"{self.stored.number} {operator} {(first if operator in ('<', '>=') else last)!r}"

    def _equal(self, value: str) -> str:
        if not value:
            return f"{self.stored.texts} IS NULL"
        as_text = f"array_has({self.stored.texts}, {_literal(value)})"
        readings = cells.read(value)
        is_code = re.fullmatch(r"0\d+", value)  # such as 007
        is_as_written = AMBIGUOUS in self.kinds and readings is not None and len(set(readings.values.values())) > 1
        if is_code or is_as_written or self.kinds <= {TEXT} or (readings is None and TEXT in self.kinds):
            return as_text
        first, last = self._stretch(value, self._kind())
        return f"{as_text} OR ({self.stored.number} >= {first!r} AND {self.stored.number} <= {last!r})"

    def _kind(self) -> str:
        """Among numbers, a text such as "on request" passes no comparison."""
        kinds = self.kinds - {TEXT}
        units = sorted({form.unit for form in self.forms} - {""})
        again = "and run `diptych index` again"
        if unclear := next((form.style for form in self.forms if form.kind == AMBIGUOUS), None):
            raise InputError(
                f"The {_PLURALS[unclear]} of the column '{self.name}' are ambiguous: {_UNCLEAR[unclear]}. "
                f"Write them as in {_PLAINLY[unclear]}, {again}."
            )
        if len(kinds) > 1 or len(units) > 1:
            mixed = units if len(kinds) == 1 else sorted(map(_PLURALS.__getitem__, kinds))
            raise InputError(
                f"The column '{self.name}' is ambiguous: it mixes {' with '.join(mixed)}. Keep one, {again}."
            )
        return kinds.pop() if kinds else TEXT

    def _stretch(self, value: str, kind: str) -> tuple[float, float]:
        """The least and the greatest that a value stands for. A year, a month or a day stands for all of its times."""
        if kind == DATE and (period := re.fullmatch(r"([1-8]\d{3})(?:-(0[1-9]|1[0-2]))?", value)):
            year, month = int(period[1]), int(period[2] or 0)
            end = datetime(year + 1, 1, 1) if month in (0, 12) else datetime(year, month + 1, 1)
            return cells.seconds_of(datetime(year, month or 1, 1)), cells.seconds_of(end) - 1e-3
        number = self._number(value, kind)
        length = 0
        if kind == DATE:
            length = {0: _DAY_SECONDS, 1: 60}.get(value.count(":"), 0)  # a day, a minute or an instant
        return number, number + max(0, length - 1e-3)

    def _number(self, value: str, kind: str) -> float:
        readings = cells.read(value)
        plainly = f"Write it as in {_PLAINLY[kind]}."
        is_truth = (
            readings is not None
            and {readings.kind, kind} == {NUMBER, BOOLEAN}
            and set(readings.values.values()) <= {0, 1}
        )
        units = {form.unit for form in self.forms} - {""}
        if readings is None or not (readings.kind == kind or is_truth) or (readings.unit and units - {readings.unit}):
            holds = f"{_PLURALS[kind]} in {min(units)}" if units else _PLURALS[kind]
            raise InputError(f"The column '{self.name}' holds {holds}, and '{value[:80]}' is none. {plainly}")
        styles = {form.style for form in self.forms if form.kind == kind} - {""}
        if not styles and "," not in value:
            styles = {cells.POINT}
        numbers = {number for style, number in readings.values.items() if style in styles}
        if not numbers:
            numbers = set(readings.values.values())
        # Whoever types 1.250 or 1,000 may mean it plainly, whatever the column's own style.
        if len(numbers) > 1 or (cells.COMMA in styles and len(set(readings.values.values())) > 1):
            raise InputError(f"In --where, '{value[:80]}' is ambiguous. {plainly}")
        return numbers.pop()


def _any_of(conditions: list[str]) -> str:
    """As a balanced tree, since the database's parser goes only so deep."""
    half = len(conditions) // 2
    return f"({_any_of(conditions[:half])}) OR ({_any_of(conditions[half:])})" if half else conditions[0]


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
