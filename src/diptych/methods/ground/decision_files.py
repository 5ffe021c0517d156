"""Prompts that are labelled with where their image should come from."""

import re
from collections import Counter
from pathlib import Path

from diptych import console
from diptych.data.rows import BadCellError, cell_texts, clean
from diptych.data.tables.columns import fold, list_columns
from diptych.data.tables.opening import read_side_table
from diptych.data.tables.to_rows import one_text
from diptych.data.text.files import Decoding
from diptych.errors import InputError

Decision = tuple[str, bool]  # a prompt, and whether to retrieve
FEWEST_OF_EACH = 2
MOST_DECISIONS = 100_000
_COLUMNS = (("prompt", "text", "caption"), ("decision", "decisions", "label"))
_RETRIEVES = {"retrieve": True, "ret": True, "generate": False, "gen": False, "same": None}


def read_decisions(path: Path, decoding: Decoding | None = None) -> list[Decision]:
    """A cell may hold several votes. A prompt for which neither way wins is left out."""
    names = (*_COLUMNS[0], *_COLUMNS[1])
    table = read_side_table(path, lambda cells: sum(fold(cell) in names for cell in cells), decoding)
    folded = list(map(fold, table.columns))
    places = []
    for spellings in _COLUMNS:
        if present := [name for name in spellings if name in folded]:
            places.append(folded.index(present[0]))
    if len(places) < 2:
        raise InputError(f"{path} needs the columns prompt and decision. {list_columns(table.columns)}")
    decisions = []
    undecided = 0
    for line, (text, cell) in table.select(places):
        try:
            prompt = one_text(text)
            votes = re.split(r"[\s,;]+", " ".join(cell_texts(cell)).casefold())
            if not prompt or not _RETRIEVES.keys() >= set(votes):
                raise BadCellError("needs a prompt, and the decision retrieve, generate or same")
        except BadCellError as error:
            raise InputError(f"{path}, {table.unit} {line} {error}.") from error
        if (retrieves := _winner(votes)) is None:
            undecided += 1
        else:
            decisions.append((clean(prompt), retrieves))
        if len(decisions) > MOST_DECISIONS:
            raise InputError(f"{path} has over the limit of {MOST_DECISIONS:,} prompts.")
    if undecided:
        console.warn(f"Left out {console.counted(undecided, 'prompt')} of {path}, for which neither way wins.")
    if any(sum(retrieves == kind for _, retrieves in decisions) < FEWEST_OF_EACH for kind in (True, False)):
        raise InputError(f"{path} needs at least {FEWEST_OF_EACH} prompts of each decision.")
    return decisions


def _winner(votes: list[str]) -> bool | None:
    (first, most), *others = Counter(_RETRIEVES[vote] for vote in votes).most_common()
    return None if others and others[0][1] == most else first
