"""What the readers of tables return, and how they find a header."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

MAX_CELL_CHARACTERS = 100_000
MAX_ROWS_ABOVE_HEADER = 50

# How many of a row's cells are names that mean something. It tells a header from a title or from data.
HeaderScore = Callable[[Sequence[str]], int]
Record = tuple[int, Sequence[Any]]  # the line or row on which it starts, and its cells
Turns = tuple[tuple[Literal["system", "user", "assistant"], str], ...]


@dataclass(frozen=True)
class Table:
    """Rows are read on demand, and only the columns asked for, so that a table is never in memory whole.

    A cell is None, text, a list of such, or for an embedded image a dict with `bytes` and `path`.
    """

    columns: list[str]
    select: Callable[[Sequence[int]], Iterator[Record]]
    description: str
    unit: str = "line"  # what a record's number counts
    images: tuple[str, ...] = ()  # columns whose type says that they hold images
    remarks: list[str] = field(default_factory=list)  # for the user; reading the rows may add some
    # Of conversations: each record's earlier turns, by its number. Reading the rows fills it.
    histories: dict[int, Turns] | None = None


class Number(str):
    """The text of a cell that its file marks as a number, so a point in it is a decimal point."""


def rate_header(cells: Sequence[str], line: int, score: HeaderScore) -> tuple[int, bool, int, int]:
    """Higher is likelier. Without any known name, the first row that has several cells wins."""
    return score(cells), sum(map(bool, cells)) > 1, -line, len(cells)


def table_of_objects(
    objects: Callable[[], Iterable[tuple[int, dict[str, Any]]]], columns: Iterable[str], description: str, unit: str
) -> Table:
    names = list(columns)

    def select(places: Sequence[int]) -> Iterator[Record]:
        keys = [names[place] for place in places]
        return ((number, [*map(record.get, keys)]) for number, record in objects())

    return Table(names, select, description, unit)
