"""Prompts that are labelled with where their picture should come from."""

from pathlib import Path

from diptych.data.columns import fold, list_columns
from diptych.data.rows import BadCellError, clean
from diptych.data.table_rows import one_text
from diptych.data.tables.opening import read_table
from diptych.errors import InputError

Decision = tuple[str, bool]  # a prompt, and whether to retrieve
FEWEST_OF_EACH = 2
MOST_DECISIONS = 100_000
_COLUMNS = (("prompt", "text", "caption"), ("decision", "label"))
_RETRIEVES = {"retrieve": True, "ret": True, "generate": False, "gen": False}


def read_decisions(path: Path) -> list[Decision]:
    table = read_table(path, lambda cells: sum(fold(cell) in (*_COLUMNS[0], *_COLUMNS[1]) for cell in cells))
    folded = list(map(fold, table.columns))
    places = [
        folded.index(found) for names in _COLUMNS if (found := next((one for one in names if one in folded), None))
    ]
    if len(places) < 2:
        raise InputError(f"{path} needs the columns prompt and decision. {list_columns(table.columns)}")
    decisions = []
    for line, cells in table.select(places):
        try:
            prompt, label = map(one_text, cells)
            if not prompt or label.casefold() not in _RETRIEVES:
                raise BadCellError("needs a prompt, and the decision retrieve or generate")
        except BadCellError as error:
            raise InputError(f"{path}, {table.unit} {line} {error}.") from error
        decisions.append((clean(prompt), _RETRIEVES[label.casefold()]))
        if len(decisions) > MOST_DECISIONS:
            raise InputError(f"{path} has over the limit of {MOST_DECISIONS:,} prompts.")
    if any(sum(own == kind for _, own in decisions) < FEWEST_OF_EACH for kind in (True, False)):
        raise InputError(f"{path} needs at least {FEWEST_OF_EACH} prompts of each decision.")
    return decisions
