"""The syntax of `--where`: conditions such as `year>=2020` or `colour in (red, blue)`, joined by AND and OR."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from diptych.data.rows import clean
from diptych.errors import InputError, suggest
from diptych.files import is_text

_OPERATOR = r"\s*(?:==|!=|<>|<=|>=|=|<|>|~)|\s+(?i:(?:not\s+)?in)(?=\s*[(\[])"
_SPELLINGS = {"==": "=", "<>": "!=", "in": "=", "not in": "!="}
_QUOTED = r"""'(?:[^']|'')*'|"(?:[^"]|"")*\""""
_JOINT = r"\s+(?i:and|or)\s+|\s*(?:[,;]|&&?|\|\|?)\s*|\s+"
_LIST = re.compile(rf"[(\[]((?:{_QUOTED}|[^()\[\]])*?)[)\]]")
_MEMBER = re.compile(rf"\s*({_QUOTED}|[^,]*?)\s*(?:,|\Z)")
_FORM = (
    "A condition is like colour=red, price<10, title~kite or colour in (red, blue), "
    "with =, !=, <, <=, >, >=, ~ (contains), in or not in."
)


@dataclass(frozen=True)
class Condition:
    column: str
    operator: str  # =, !=, <, <=, >, >= or ~
    values: tuple[str, ...]  # several of a list


def parse_where(written: str, columns: Sequence[str]) -> list[list[Condition]]:
    """Alternatives, of each of which all conditions must hold."""
    if not is_text(written):
        raise InputError("--where has bytes that are not text.")
    written = clean(written.strip())
    rest = written
    names = {clean(column): column for column in sorted(columns, key=len, reverse=True)}  # A name may hold an operator.
    known = "|".join(map(re.escape, names)) or "(?!)"
    start = re.compile(rf"({known})({_OPERATOR})\s*")
    joint = re.compile(rf"({_JOINT})(?=(?:{known})(?:{_OPERATOR}))")
    alternatives: list[list[Condition]] = [[]]
    while True:
        if not (match := start.match(rest)):
            raise _explained(rest, written, columns)
        operator = " ".join(match[2].lower().split())
        rest = rest[match.end() :]
        enclosed = (_LIST if operator.endswith("in") else re.compile(_QUOTED)).match(rest)
        following = joint.search(rest, enclosed.end() if enclosed else 0)
        values = _values(rest[: following.start()] if following else rest, operator, written, columns)
        alternatives[-1].append(Condition(names[match[1]], _SPELLINGS.get(operator, operator), values))
        if following is None:
            return alternatives
        if following[1].strip().lower() in ("or", "|", "||"):
            alternatives.append([])
        rest = rest[following.end() :]


def _values(text: str, operator: str, written: str, columns: Sequence[str]) -> tuple[str, ...]:
    if operator.endswith("in"):
        if not (listed := _LIST.fullmatch(text)) or not listed[1].strip():
            raise InputError(f"In --where '{written[:80]}', write a list as in colour in (red, 'light blue').")
        return tuple(_unquoted(member) for member in _MEMBER.findall(listed[1]) if member)
    if not re.fullmatch(_QUOTED, text):
        if operator == "=" and re.match(r"[<>]\s*[+-]?\d", text):
            raise InputError(f"In --where '{written[:80]}', write {text[0]}= in place of ={text[0]}.")
        if mistyped := re.search(r"\s(?:(?i:and|or)\s+\(?|(?=[^\W\d][\w.]*[=<>!~]))([^\W\d][\w.]*\s*[=<>!~].*)", text):
            raise _explained(mistyped[1], written, columns)
        if operator != "~" and re.search(r"\s(?i:or)\s|[^\W\d],[^\W\d]", text):
            raise InputError(
                f"In --where '{written[:80]}', write several values as in colour in (red, blue), or put one in quotes."
            )
    return (_unquoted(text),)


def _unquoted(text: str) -> str:
    return text[1:-1].replace(2 * text[0], text[0]) if re.fullmatch(_QUOTED, text) else text


def _explained(rest: str, written: str, columns: Sequence[str]) -> InputError:
    name = re.split(_OPERATOR, rest)[0].strip()
    if name.strip("( ") in columns and "(" in written:
        return InputError("--where takes no brackets around conditions. Repeat it for each part that must hold.")
    if name == rest or name in columns:
        return InputError(f"--where cannot be '{written[:80]}'. {_FORM}")
    known = f"Its columns are: {', '.join(columns[:30])}." if columns else "It has none."
    return InputError(f"The index has no column '{name[:80]}'. {known}{suggest(name, columns)}")
