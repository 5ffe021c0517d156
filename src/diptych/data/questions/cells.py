"""The cells that only a fusion model's tables have."""

import ast
import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from diptych.data.details import MOST_BOXES, Box
from diptych.data.rows import BadCellError, cell_texts
from diptych.data.tables.table import MAX_CELL_CHARACTERS

_LINK = re.compile(r"(\d{1,6})-(\d{1,6})")


def boxes_in(cell: Any) -> tuple[Box, ...]:
    """A list of boxes, or one, also as JSON or as Python prints it."""
    try:
        if isinstance(cell, str):
            cell = json.loads(cell.replace("(", "[").replace(")", "]").strip() or "[]")
        is_single_box = cell and not isinstance(cell[0], list | tuple)
        listed = [cell] if is_single_box else (cell or [])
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
    matches = list(map(_LINK.fullmatch, cell.split()))
    links = tuple((int(link[1]), int(link[2])) for link in matches if link)
    if len(links) < len(matches):
        raise BadCellError("has an alignment that is not like 0-0 1-2")
    return links


def listed_in(cell: Any) -> list[str]:
    """A cell's answers or choices. Hub datasets keep each as an object, and pandas prints such lists into a cell."""
    if isinstance(cell, str) and len(cell) <= MAX_CELL_CHARACTERS and re.fullmatch(r"\s*\[\s*[-\d{].*]\s*", cell, re.S):
        gaps = r"(?<=})\s+(?={)" if "{" in cell else r"(?<=[\d.])\s+(?=[-\d])"
        commas = re.sub(gaps, ",", cell)
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            cell = list(ast.literal_eval(commas.strip()))
    if isinstance(cell, list):
        cell = [item.get("answer", item) if isinstance(item, dict) else item for item in cell]
    return list(map(whole_number, cell_texts(cell)))


def whole_number(text: str) -> str:
    """pandas saves 2 as 2.0 if its column has a gap."""
    return text[:-2] if re.fullmatch(r"-?\d+\.0", text) else text


def chosen_places(
    answers: Sequence[str], choices: Sequence[Sequence[str]], first: int | None, are_places: bool
) -> list[int | None]:
    """A table's answers are all the right choice's text, or its letter, or its number. `first` is that of a column.

    None stands for an empty answer, and -1 for one that names no choice in the way that most rows do.
    """
    # Hub datasets mark a withheld answer with -1.
    rows = [
        ("" if answer == "-1" and answer not in row_choices else answer, row_choices)
        for answer, row_choices in zip(answers, choices, strict=True)
    ]
    numbers = [(int(answer), len(row_choices)) for answer, row_choices in rows if re.fullmatch("[0-9]{1,6}", answer)]
    has_zero = any(number == 0 for number, _ in numbers)
    has_last = any(number == count for number, count in numbers)
    first_number = 1 if has_last and not has_zero else 0

    def by_text(answer: str, row_choices: Sequence[str]) -> int:
        if answer in row_choices:
            return row_choices.index(answer)
        folded = [choice.casefold() for choice in row_choices]
        return folded.index(answer.casefold()) if answer.casefold() in folded else -1

    def by_letter(answer: str, row_choices: Sequence[str]) -> int:
        match = re.fullmatch(r"\(?([A-Za-z])[.)]?", answer)
        return ord(match[1].upper()) - ord("A") if match else -1

    def by_number(answer: str, row_choices: Sequence[str]) -> int:
        return int(answer) - first_number if re.fullmatch("[0-9]{1,6}", answer) else -1

    def places(read: Callable[[str, Sequence[str]], int]) -> list[int | None]:
        chosen: list[int | None] = []
        for answer, row_choices in rows:
            if not answer:
                chosen.append(None)
                continue
            place = read(answer, row_choices)
            chosen.append(place if 0 <= place < len(row_choices) else -1)
        return chosen

    texts, letters, counted = map(places, (by_text, by_letter, by_number))
    readings = [letters, counted] if are_places else [texts, letters, counted]
    best = min(readings, key=lambda reading: reading.count(-1))
    if best is texts and -1 not in counted and counted != texts:
        raise BadCellError(
            "has answers that could be the choices' texts or their places. "
            "Call a column of places answer_index, or use letters"
        )
    if best is counted and not has_zero and not has_last and first != 0:
        raise BadCellError("numbers its answers, which could count from 0 or from 1. Use letters or texts")
    return best
