"""A table's rows with their details. The files of VQA v2 and VCR are told by their columns."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from diptych.data.config import DataOptions
from diptych.data.details import MOST_CHOICES, Details, Task, Text
from diptych.data.media.extents import Spool
from diptych.data.questions.answers import answer_name, soft_scores
from diptych.data.questions.cells import alignment_in, boxes_in, chosen_places, listed_in, whole_number
from diptych.data.questions.graphs import graph_key
from diptych.data.questions.vcr import list_vcr
from diptych.data.questions.vqa import list_vqa
from diptych.data.rows import BadCellError, Listing, Row, cell_texts, clean
from diptych.data.tables.columns import fold, list_columns, usual_field
from diptych.data.tables.table import Table
from diptych.data.tables.to_rows import list_table, one_text
from diptych.data.text.language_names import language_name
from diptych.errors import InputError, suggest

# Per role, patterns of folded names. The first that any column has wins.
_QUESTIONS = ("question", "query", "hypothesis")
_ALWAYS = {
    "id": ("questionid|qid", "id"),
    "language": ("lang|language",),
    "knowledge": ("knowledge",),
    "graph": ("graph",),
    "boxes": ("boxes|bboxes|box",),
}
_BY_TASK: dict[str, dict[str, tuple[str, ...]]] = {
    "pretrain": {"translation": ("translation",), "alignment": ("alignment",)},
    "vqa": {"answer": ("answers", r"answer\d*", "labels?")},
    "choice": {
        "choices": ("choices|options", r"(choice|option|ending)(\d+|[a-z])", "[a-h]", r"answer(\d+|[a-h])"),
        "answer": ("answer|correctanswer|correct", "answer(label|idx|index|key)|correctchoiceidx|label"),
    },
}
_SEVERAL = ("answer", "choices")
_NUMBERS_IN_BRACKETS = re.compile(r"\[[-\d.,\s]+]")


def list_question_table(
    task: Task,
    needs_truth: bool,
    is_stored: Callable[[str], bool] | None,
    table: Table,
    path: Path | None,
    options: DataOptions,
    secondary: bool,
    wanted: Collection[str],
    spool: Spool,
) -> Listing:
    """`is_stored` tells whether a name has precomputed regions, if those stand in for the images."""
    columns = set(table.columns)
    name = "the dataset" if path is None else str(path)
    if path is not None and {"annot_id", "answer_choices", "img_fn"} <= columns:
        options.require(f"{name} is a VCR file", secondary, "image_column", "text_column", "label_column")
        return list_vcr(table, path, options, secondary, reads_boxes=is_stored is None)
    if path is not None and _is_vqa(table, options):
        options.require(f"{name} is a VQA file", secondary, "text_column", "label_column", "group")
        return list_vqa(table, path, options, secondary, is_stored)
    roles = _roles(table, task, options, name, secondary)
    if not needs_truth:
        roles.pop("answer", None)
    if options.text_column is None or (secondary and fold(options.text_column) not in map(fold, columns)):
        prefers_captions = task in ("pretrain", "match") and usual_field(table.columns, "text")
        questions = [] if prefers_captions else _matching(table, _QUESTIONS)
        options = options.replace(text_column=table.columns[questions[0]] if questions else options.text_column)
    if task != "classify":
        options = options.replace(label_column=None)
        wanted = ("image", "text")
    elif options.label_column is None and not _matching(table, ("labels?|class",)):
        others = _matching(table, ("goldlabel|answer",))
        options = options.replace(label_column=table.columns[others[0]] if others else None)
    if task == "classify" and options.label_column is not None and options.text_column is None:
        texts = _matching(table, ("captions?", "texts?|sentence", "description|title"))
        options = options.replace(text_column=table.columns[texts[0]] if texts else None)
    listing = list_table(table, path, options, secondary, wanted, spool)
    is_memes = task == "classify" and columns - {"label"} == {"id", "img", "text"}
    defaults = Details(layout="memes" if is_memes else "")
    details = _details(table, roles, task, name, Path() if path is None else path.parent, defaults)
    first_rows: dict[int, Row] = {}
    for row in listing.rows:
        row.details = details[row.line]
        row.label = whole_number(row.label)
        first = first_rows.setdefault(row.line, row)
        if first.label != row.label:
            raise InputError(f"{name}, {table.unit} {row.line} has several labels, and a row takes one.")
        if first is not row and task in ("vqa", "choice"):
            raise InputError(f"{name}, {table.unit} {row.line} has several questions. Give each its own row.")
        if row.details.alignment:
            row.details = _aligned(row.details, row.caption, f"{name}, {table.unit} {row.line}")
    used = "".join(f"; {role} column '{table.columns[places[0]]}'" for role, places in roles.items())
    return replace(listing, roles=listing.roles | roles.keys(), description=listing.description + used)


def task_in(table: Table, options: DataOptions) -> Task | None:
    """`vqa` or `choice` by a table's columns, or None if it has no questions with answers."""
    if "answer_choices" in table.columns:
        return "choice"
    if _is_vqa(table, options):
        return "vqa"
    has_text = question_column(table, options) or usual_field(table.columns, "text")
    has_answers = _matching(table, ("answers?|correctanswer", r"answer\d+")) or options.label_column is not None
    if not (has_text and has_answers) and not _matching(table, _QUESTIONS):
        return None
    has_letters = _matching(table, ["a"]) and _matching(table, ["b"])
    return "choice" if has_letters or _matching(table, _BY_TASK["choice"]["choices"][:2]) else "vqa"


def question_column(table: Table, options: DataOptions) -> str | None:
    return options.text_column or next((table.columns[place] for place in _matching(table, _QUESTIONS)), None)


def answers_as_written(table: Table, options: DataOptions, name: str, secondary: bool) -> dict[int, list[str]]:
    """By the record's number, before case and spacing are evened out."""
    places = _roles(table, "vqa", options, name, secondary).get("answer")
    if not places:
        return {}
    has_votes = fold(table.columns[places[0]]).endswith("s")

    def texts(cell: Any) -> list[str]:
        """Numbers in brackets are one answer, such as a box, unless the column is named for several."""
        written = f"[{', '.join(map(str, cell))}]" if isinstance(cell, list) else str(cell).strip()
        return [written] if not has_votes and _NUMBERS_IN_BRACKETS.fullmatch(written) else listed_in(cell)

    return {line: [text for cell in cells for text in texts(cell)] for line, cells in table.select(places)}


def _is_vqa(table: Table, options: DataOptions) -> bool:
    """A user's own list may have the same ids beside a column of images."""
    others = set(table.columns) - {"image_id"}
    has_images = options.image_column in others or usual_field(others, "image")
    is_listed = table.description.startswith("the JSON list")
    return is_listed and {"question_id", "image_id"} <= set(table.columns) and not has_images


def _matching(table: Table, patterns: Sequence[str]) -> list[int]:
    for pattern in patterns:
        if places := [place for place, name in enumerate(table.columns) if re.fullmatch(pattern, fold(name))]:
            return places
    return []


def _roles(table: Table, task: Task, options: DataOptions, name: str, secondary: bool) -> dict[str, list[int]]:
    roles = {role: _matching(table, patterns) for role, patterns in (_ALWAYS | _BY_TASK.get(task, {})).items()}
    if "answer" in roles and (named := options.label_column) is not None:
        places = _matching(table, [re.escape(fold(named))])
        if not places and not secondary:
            hint = list_columns(table.columns) + suggest(named, table.columns)
            raise InputError(f"{name} has no column '{named}' (--label-column). {hint}")
        roles["answer"] = places or roles["answer"]
    for role, places in roles.items():
        if len(places) > 1 and (role not in _SEVERAL or (task, role) == ("choice", "answer")):
            names = ", ".join(repr(table.columns[place]) for place in places)
            raise InputError(f"{name} has several possible {role} columns: {names}. Rename all but one.")
    choices = roles.get("choices", [])
    if len(choices) > 1:
        choices.sort(key=lambda place: (len(table.columns[place]), fold(table.columns[place])))
        # After a gap, a letter is something else, such as h for the height.
        letters = [fold(table.columns[place]) for place in choices]
        roles["choices"] = [
            place for n, place in enumerate(choices) if len(letters[n]) > 1 or letters[n] == chr(ord("a") + n)
        ]
    return {role: places for role, places in roles.items() if places}


def _details(
    table: Table, roles: dict[str, list[int]], task: Task, name: str, folder: Path, defaults: Details
) -> dict[int, Details]:
    """By the record's number."""
    places = [place for role_places in roles.values() for place in role_places]
    by_line = {}
    answers = []
    key_of = cache(graph_key)
    for line, values in table.select(places or [0]):
        by_place = dict(zip(places, values, strict=False))
        cells = {role: [by_place[place] for place in role_places] for role, role_places in roles.items()}
        try:
            details = _of_cells(cells, defaults)
            votes = [text for cell in cells.get("answer", ()) for text in listed_in(cell) if text]
            if task == "vqa":
                details = replace(details, answers=soft_scores(list(map(answer_name, votes))))
            elif task == "choice":
                answers.append(clean(one_text(votes)))
            if graph := _text(cells, "graph"):
                details = replace(details, graph=folder / graph, graph_key=key_of(folder / graph))
            by_line[line] = details
        except BadCellError as error:
            raise InputError(f"{name}, {table.unit} {line} {error}.") from error
    if task != "choice" or "choices" not in roles:
        return by_line
    first = 0 if re.search(r"\D0$", table.columns[roles["choices"][0]]) else None
    try:
        choices = [[str(text[0]) for text in details.choices] for details in by_line.values()]
        are_places = any(fold(table.columns[place]).endswith(("idx", "index")) for place in roles.get("answer", ()))
        chosen = chosen_places(answers, choices, first, are_places)
    except BadCellError as error:
        raise InputError(f"{name} {error}.") from error
    if -1 in chosen:
        line = list(by_line)[chosen.index(-1)]
        answer = answers[chosen.index(-1)]
        raise InputError(f"{name}, {table.unit} {line} has the answer '{answer[:80]}', which is none of its choices.")
    return {
        line: replace(details, choice=place) for (line, details), place in zip(by_line.items(), chosen, strict=True)
    }


def _of_cells(cells: dict[str, list[Any]], defaults: Details) -> Details:
    choices = [clean(text) for cell in cells.get("choices", ()) for text in listed_in(cell)]
    while choices and not choices[-1]:
        choices.pop()
    if "" in choices or len(choices) > MOST_CHOICES:
        raise BadCellError(f"has an empty choice before its last, or over the limit of {MOST_CHOICES:,}")
    knowledge = " ".join(cell_texts(cells["knowledge"][0])) if "knowledge" in cells else ""
    return replace(
        defaults,
        id=_text(cells, "id"),
        language=language_name(_text(cells, "language")),
        choices=tuple((text,) for text in choices),
        translation=_whole(_text(cells, "translation")),
        alignment=alignment_in(_text(cells, "alignment")),
        knowledge=_whole(clean(knowledge)),
        boxes=boxes_in(cells["boxes"][0]) if "boxes" in cells else (),
    )


def _aligned(details: Details, caption: str, place: str) -> Details:
    words = caption.split()
    translated = [word for part in details.translation for word in str(part).split()]
    if any(first >= len(words) or second >= len(translated) for first, second in details.alignment):
        raise InputError(f"{place} has an alignment that points past the last word. It counts words from 0.")
    return replace(details, text=tuple(words), translation=tuple(translated))


def _text(cells: dict[str, list[Any]], role: str) -> str:
    return clean(one_text(cells[role][0])) if role in cells else ""


def _whole(text: str) -> Text:
    return (text,) if text else ()
