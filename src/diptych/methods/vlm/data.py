"""Reading captions, questions, conversations and fields as what a model is asked, and what it should reply."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from diptych.console import counted
from diptych.data.config import DataOptions
from diptych.data.dataset import Dataset, Sample
from diptych.data.details import Details, plain
from diptych.data.media.extents import Spool
from diptych.data.questions.answers import answer_name, soft_scores
from diptych.data.questions.table import answers_as_written, list_question_table, question_column, task_in
from diptych.data.reading import read_dataset
from diptych.data.rows import BadCellError, Listing, Problem, cell_texts, clean
from diptych.data.sources.names import Source
from diptych.data.tables.columns import fold, list_columns
from diptych.data.tables.table import Table, Turns
from diptych.data.tables.to_rows import list_table
from diptych.data.text.tidying import tidy
from diptych.errors import InputError, suggest

Kind = Literal["caption", "question", "conversation", "fields"]
WHICH_CLASS = "What is this?"  # the question that a label answers


@dataclass(frozen=True, slots=True)
class Exchange(Details):
    """Of a row that is no caption. Its `caption` is then the question."""

    kind: Kind = "question"
    reply: str = ""
    earlier: Turns = ()


def kind_of(row: Sample) -> Kind:
    return row.details.kind if isinstance(row.details, Exchange) else "caption"


def reply_of(row: Sample) -> str:
    return row.details.reply if isinstance(row.details, Exchange) else tidy(row.caption)


def choices_of(row: Sample) -> list[str]:
    return list(map(plain, row.details.choices))


def read_exchanges(source: Source, options: DataOptions, fields: Sequence[str], secondary: bool = False) -> Dataset:
    dataset = read_dataset(source, options, need_text=None, secondary=secondary, tabler=partial(_list, fields))
    if fields and any(kind_of(row) != "fields" for row in dataset.samples):
        raise InputError(f"--fields names the columns of a table, and {dataset.name} is none.")
    samples = [row if row.caption or not row.label else _as_question(row) for row in dataset.samples]
    if not all(map(reply_of, samples)):
        raise InputError(
            f"{dataset.name} has no captions, questions with answers, conversations or labels. Name their columns "
            "with --text-column and --label-column, or with --fields."
        )
    classes = [] if dataset.has_captions else dataset.classes
    return replace(dataset, samples=[replace(row, label="") for row in samples], classes=classes)


def _as_question(row: Sample) -> Sample:
    return replace(row, caption=WHICH_CLASS, details=Exchange(answers=((row.label, 1.0),), reply=row.label))


def _list(
    fields: Sequence[str],
    table: Table,
    path: Path | None,
    options: DataOptions,
    secondary: bool,
    wanted: Collection[str],
    spool: Spool,
) -> Listing:
    name = "the dataset" if path is None else str(path)
    if fields:
        question = question_column(table, options)
        roles = ("image", "text") if question else ("image",)
        listing = list_table(table, path, options.replace(text_column=question), secondary, roles, spool)
        details = _fields(table, fields, name)
        listing = replace(listing, description=f"{listing.description}; the fields {', '.join(fields)}")
    elif table.histories is not None:
        listing = list_table(table, path, options.replace(text_column=None), secondary, ("image",), spool)
        places = [table.columns.index(column) for column in ("question", "answer")]
        records = dict(table.select(places))
        details = {line: _exchange(reply, table.histories[line]) for line, (_, reply) in records.items()}
        for row in listing.rows:
            row.caption = clean(records[row.line][0])
    elif (task := task_in(table, options)) is not None:
        listing = list_question_table(task, True, None, table, path, options, secondary, wanted, spool)
        if "answer" not in listing.roles:
            raise InputError(f"{name} has questions, but no answers. Name their column with --label-column.")
        is_benchmark = any(row.details.layout for row in listing.rows)
        written = {} if is_benchmark or task == "choice" else answers_as_written(table, options, name, secondary)
        details = {row.line: _answered(row.details, written.get(row.line, ())) for row in listing.rows}
        if voted := sum(len(exchange.answers) > 1 for exchange in details.values() if not exchange.layout):
            listing.remarks.append(
                f"{name} has different answers in {counted(voted, 'row')}. The commonest is learned."
            )
    else:
        return list_table(table, path, options, secondary, wanted, spool)
    for row in listing.rows:
        row.details = details[row.line]
        if not details[row.line].reply:
            row.content = Problem("no answer")
    return listing


def _exchange(reply: str, earlier: Turns) -> Exchange:
    return Exchange(answers=((reply, 1.0),), kind="conversation", reply=clean(reply), earlier=earlier)


def _answered(details: Details, written: Sequence[str]) -> Exchange:
    """The model learns the best answer in its own spelling."""
    if details.choices:
        reply = "" if details.choice is None else plain(details.choices[details.choice])
    else:
        answers = soft_scores(list(map(answer_name, written))) if written else details.answers
        details = replace(details, answers=answers)
        best = answers[0][0] if answers else ""
        reply = next((clean(text) for text in written if answer_name(text) == best), best)
    return Exchange(
        details.id, details.layout, answers=details.answers, choices=details.choices, choice=details.choice, reply=reply
    )


def _fields(table: Table, fields: Sequence[str], name: str) -> dict[int, Exchange]:
    places = []
    for field in fields:
        matching = [place for place, column in enumerate(table.columns) if column == field]
        matching = matching or [place for place, column in enumerate(table.columns) if fold(column) == fold(field)]
        if len(matching) != 1:
            hint = list_columns(table.columns) + ("" if matching else suggest(field, table.columns))
            raise InputError(f"{name} has {'more than one' if matching else 'no'} column '{field}' (--fields). {hint}")
        if matching[0] in places:
            raise InputError(f"--fields names the column '{field}' twice.")
        places += matching
    records = {}
    has_lists = [False] * len(places)
    for line, cells in table.select(places):
        try:
            records[line] = [[clean(text) for text in cell_texts(cell) if text] for cell in cells]
        except BadCellError as error:
            raise InputError(f"{name}, {table.unit} {line} {error}.") from error
        has_lists = [known or len(texts) > 1 for known, texts in zip(has_lists, records[line], strict=True)]
    details = {}
    for line, cells in records.items():
        # Text, whatever the file's types, so that every format teaches the same.
        values = [
            texts if is_list else next(iter(texts), None) for texts, is_list in zip(cells, has_lists, strict=True)
        ]
        reply = json.dumps(dict(zip(fields, values, strict=True)), ensure_ascii=False) if any(cells) else ""
        details[line] = Exchange(kind="fields", reply=reply)
    return details
