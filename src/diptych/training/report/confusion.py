"""The layout of a confusion matrix that stays readable with many classes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

_ALWAYS_WHOLE = 20  # classes
_MOST_SHOWN = 48


class Cell(NamedTuple):
    row: int
    column: int
    count: int  # type: ignore[assignment]
    fraction: float  # of its row


@dataclass(frozen=True)
class Matrix:
    classes: list[str]
    cells: list[Cell]
    left_out: int
    is_cut: bool  # whether any class that is left out has errors


def lay_out(confusion: Mapping[str, Mapping[str, int]]) -> Matrix:
    """Empty if there is no error. Of many classes, it has the pairs that are confused most."""
    every = sorted({*confusion, *(name for row in confusion.values() for name in row)})
    pairs: Counter[tuple[str, str]] = Counter()
    for truth, row in confusion.items():
        for predicted, count in row.items():
            if predicted != truth:
                pairs[min(truth, predicted), max(truth, predicted)] += count
    partners: defaultdict[str, list[str]] = defaultdict(list)  # the most confused first
    for (first, second), _ in pairs.most_common():
        if len(partners.keys() | {first, second}) <= _MOST_SHOWN:
            partners[first].append(second)
            partners[second].append(first)
    order: dict[str, int] = {}

    def visit(name: str) -> None:
        if name not in order:
            order[name] = len(order)
            for partner in partners.get(name, ()):
                visit(partner)

    for name in [*partners, *(every if pairs and len(every) <= _ALWAYS_WHOLE else ())]:
        visit(name)
    cells = [
        Cell(order[truth], order[predicted], count, count / sum(row.values()))
        for truth, row in confusion.items()
        for predicted, count in row.items()
        if truth in order and predicted in order
    ]
    is_cut = any(name not in order for pair in pairs for name in pair)
    return Matrix(list(order), cells, len(every) - len(order), is_cut)
