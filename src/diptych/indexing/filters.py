"""Conditions on the user's columns, such as `year>=2020`. Names and values reach the database only as data.

Each column is stored twice: as a list of texts, and as a number where it is one.
"""

import math
import re
from collections.abc import Sequence

from diptych.data.rows import clean
from diptych.errors import InputError, suggest
from diptych.files import digest

MOST_CONDITIONS = 100
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_DATE = re.compile(r"[0-9]{4}(-[0-9]{2}){0,2}")
_AMOUNT = re.compile(r"[$€£¥]\s*[\d.,]+|[+-]?[\d.,]+\s*[$€£¥%]|[+-]?\d[\d.]*[,' ][\d.,' ]+")
_EXACT_WHOLE = 2**53
_OPERATOR = re.compile(r"\s*(==|!=|<>|<=|>=|=|<|>|~)\s*(.*)", re.DOTALL)
_QUOTED = re.compile(r"""(['"])((?:(?!\1).|\1\1)*)\1""", re.DOTALL)
_SQL = re.compile(r"""(['"]).*\1\s+(and|or)\s""", re.IGNORECASE | re.DOTALL)
_FORM = "A condition is like colour=red, price<10 or title~kite, with =, !=, <, <=, >, >= or ~ (contains)."


def stored_names(column: str) -> tuple[str, str]:
    """LanceDB refuses some names, and others are its own."""
    return f"texts_{digest(column)[:16]}", f"number_{digest(column)[:16]}"


def number_in(text: str) -> float | None:
    """A long whole number is a name, which rounding would mix up with others."""
    if not _NUMBER.fullmatch(text) or not math.isfinite(number := float(text)):
        return None
    return None if text.lstrip("+-").isdigit() and abs(number) >= _EXACT_WHOLE else number


def as_sql(conditions: Sequence[str], columns: Sequence[str]) -> str | None:
    """All must hold."""
    if len(conditions) > MOST_CONDITIONS:
        raise InputError(f"There are over {MOST_CONDITIONS} conditions in --where.")
    return " AND ".join(f"({_condition(clean(one.strip()), columns)})" for one in conditions) or None


def _condition(written: str, columns: Sequence[str]) -> str:
    column, operator, value = _parts(written, columns)
    (texts, numbers), number = stored_names(column), number_in(value)
    literal = "'" + value.replace("'", "''") + "'"
    if operator == "~":
        return f"strpos(lower(array_to_string({texts}, '\n')), lower({literal})) > 0"
    # Dates in ISO form compare rightly as text. A year, a month or a day stands for all of its times.
    start, is_date = f"{texts}[1] LIKE '____-__%' AND substr({texts}[1], 1, {len(value)})", _DATE.fullmatch(value)
    if operator in ("<", "<=", ">", ">="):
        if number is None and (not value or _AMOUNT.fullmatch(value)):
            raise InputError(f"In --where '{written[:80]}', write the bound as a plain number, such as 1000 or 9.5.")
        if number is not None:
            return f"{numbers} {operator} {number!r}" + f" OR ({start} {operator} {literal})" * bool(is_date)
        return f"{start if is_date else f'{texts}[1]'} {operator} {literal}"
    equal = f"array_has({texts}, {literal})" if value else f"{texts} IS NULL"
    equal += f" OR ({start} = {literal})" * bool(is_date)
    if number is not None and not re.match(r"0\d", value):  # 007 is a code.
        equal += f" OR {numbers} = {number!r}"
    return equal if operator in ("=", "==") else f"({equal}) IS NOT TRUE"


def _parts(written: str, columns: Sequence[str]) -> tuple[str, str, str]:
    if written.encode(errors="replace").decode() != written:
        raise InputError("--where has bytes that are not text.")
    for column in sorted(columns, key=len, reverse=True):  # A name may have an operator in it.
        if written.startswith(clean(column)) and (found := _OPERATOR.fullmatch(written, len(clean(column)))):
            if quoted := _QUOTED.fullmatch(value := found[2]):
                return column, found[1], quoted[2].replace(2 * quoted[1], quoted[1])
            if found[1] == "=" and re.match(r"[<>]\s*[+-]?\d", value):
                raise InputError(f"In --where '{written[:80]}', write {value[0]}= in place of ={value[0]}.")
            names = "|".join(map(re.escape, columns))
            if _SQL.match(value) or re.search(rf"(\s(?i:and|or)\s|[,;&|])\s*({names})\s*[=<>!~]", value):
                raise InputError(f"--where takes one condition, not '{written[:80]}'. Repeat it for each.")
            return column, found[1], value
    name = re.split("[=<>!~]", written)[0].strip()
    if name == written or name in columns:
        raise InputError(f"--where cannot be '{written[:80]}'. {_FORM}")
    known = f"Its columns are: {', '.join(columns[:30])}." if columns else "It has none."
    raise InputError(f"The index has no column '{name[:80]}'. {known}{suggest(name, columns)}")
