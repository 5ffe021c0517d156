"""The cells that only a fusion model's tables have."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from diptych.data.details import MOST_BOXES, Box
from diptych.data.rows import BadCellError

_LINK = re.compile(r"(\d{1,6})-(\d{1,6})")


def boxes_in(cell: Any) -> tuple[Box, ...]:
    """A list of boxes, or one, also as JSON or as Python prints it."""
    try:
        if isinstance(cell, str):
            cell = json.loads(cell.replace("(", "[").replace(")", "]").strip() or "[]")
        listed = [cell] if cell and not isinstance(cell[0], list | tuple) else cell or []
        boxes = tuple(tuple(map(float, box)) for box in listed)
    except (ValueError, TypeError, KeyError, RecursionError):
        boxes = ((),)
    if not all(len(box) == 4 and all(map(math.isfinite, box)) for box in boxes):
        raise BadCellError("has boxes that are not like [[10, 20, 110, 90], ...]")
    if len(boxes) > MOST_BOXES:
        raise BadCellError(f"has over the limit of {MOST_BOXES:,} boxes")
    if any(right <= left or bottom <= top for left, top, right, bottom in boxes):
        raise BadCellError("has a box without area. Give left, top, right and bottom, not a width and a height")
    return boxes


def alignment_in(cell: str) -> tuple[tuple[int, int], ...]:
    """Pairs such as 0-0 1-2, which count words from 0, as fast_align writes them."""
    found = list(map(_LINK.fullmatch, cell.split()))
    links = tuple((int(link[1]), int(link[2])) for link in found if link)
    if len(links) < len(found):
        raise BadCellError("has an alignment that is not like 0-0 1-2")
    return links


def chosen_places(answers: Sequence[str], choices: Sequence[Sequence[str]], first: int | None) -> list[int | None]:
    """A table's answers are all the right choice's text, or its letter, or its number. `first` is that of a column.

    None stands for an empty answer, and -1 for one that names no choice.
    """
    rows = [(answer, own) for answer, own in zip(answers, choices, strict=True) if answer]

    def by_text(answer: str, own: Sequence[str]) -> int:
        folded = [one.casefold() for one in own]
        return (
            own.index(answer)
            if answer in own
            else folded.index(answer.casefold())
            if answer.casefold() in folded
            else -1
        )

    def by_count(answer: str, own: Sequence[str]) -> int:
        place = int(answer) - (first or 0) if answer.isdecimal() else ord(answer.upper()[0]) - ord("A")
        return place if 0 <= place < len(own) else -1

    read = by_text
    if not all(by_text(*row) >= 0 for row in rows):
        if all(re.fullmatch("[A-Za-z]", answer) for answer, _ in rows):
            read = by_count
        elif all(re.fullmatch("[0-9]{1,6}", answer) for answer, _ in rows):
            has_zero, has_last = any(not int(one) for one, _ in rows), any(int(one) == len(own) for one, own in rows)
            if not has_zero and not has_last and first != 0:
                raise BadCellError("numbers its answers, which could count from 0 or from 1. Use letters or texts")
            read, first = by_count, int(has_last and not has_zero)
    return [read(answer, own) if answer else None for answer, own in zip(answers, choices, strict=True)]
