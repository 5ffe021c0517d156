"""VQA v2: a file of questions, with the file of their annotations beside it."""

import re
from collections.abc import Callable
from pathlib import Path

from diptych.data.config import DataOptions
from diptych.data.details import Details
from diptych.data.questions.answers import soft_scores, vqa_name
from diptych.data.rows import BadCellError, Listing, Row, clean
from diptych.data.sources.locating import Locator, UncertainPlaceError, find_locator
from diptych.data.tables.columns import list_columns
from diptych.data.tables.opening import read_side_table
from diptych.data.tables.table import Table
from diptych.data.tables.to_rows import one_text
from diptych.errors import InputError

_PROBES = 24


def list_vqa(
    table: Table, path: Path, options: DataOptions, secondary: bool, is_stored: Callable[[str], bool] | None
) -> Listing:
    if "question" not in table.columns:
        raise InputError(f"{path} has VQA's annotations. Pass the file of questions, and keep this one beside it.")
    annotations = path.with_name(path.name.replace("OpenEnded_", "").replace("questions", "annotations"))
    votes = _votes(annotations) if annotations != path and annotations.is_file() else None
    kinds = _cells(annotations, options.by_column) if votes and options.by_column else {}
    rows = []
    places = [table.columns.index(column) for column in ("question_id", "image_id", "question")]
    for number, cells in table.select(places):
        try:
            question_id, image, question = map(one_text, cells)
        except BadCellError as error:
            raise InputError(f"{path}, item {number} {error}.") from error
        details = Details(question_id, "vqa", answers=soft_scores(votes.get(question_id, ()) if votes else ()))
        rows.append(Row(image, clean(question), line=number, details=details, by=kinds.get(question_id, "")))
    template, locator = _naming(rows, path, options, secondary, is_stored)
    for row in rows:
        row.source = template.format(row.source)
    roles = frozenset({"image", "text", "answer"} if votes else {"image", "text"})
    hint = f"Its answers are looked for in {annotations.name}, beside it."
    kind = f"VQA v2 with {annotations.name}" if votes else "VQA v2"
    description = kind + locator.description
    return Listing(
        rows, roles, description, hint, locator, "item", [*table.remarks, *locator.remarks], [path, annotations]
    )


def _votes(path: Path) -> dict[str, list[str]]:
    table = read_side_table(path, len)
    try:
        records = table.select([table.columns.index(column) for column in ("question_id", "answers")])
        return {question: [vqa_name(vote["answer"]) for vote in answers] for _, (question, answers) in records}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"In {path}, each annotation needs a question_id, and answers with an 'answer'.") from error


def _cells(path: Path, column: str) -> dict[str, str]:
    """By question. Annotations have an answer_type and a question_type."""
    table = read_side_table(path, len)
    if column not in table.columns:
        raise InputError(f"{path} has no column '{column}' (--by). {list_columns(table.columns)}")
    records = table.select([table.columns.index("question_id"), table.columns.index(column)])
    return {str(question): str(cell) for _, (question, cell) in records}


def _naming(
    rows: list[Row], path: Path, options: DataOptions, secondary: bool, is_stored: Callable[[str], bool] | None
) -> tuple[str, Locator]:
    """The files give only an image's number, and COCO's releases have named it in several ways."""
    match = re.search(r"(train|val|test)(?:-dev)?(20\d\d)", path.name)
    parts = ["".join(match.groups())] if match else ["train2014", "val2014", "test2015"]
    folders = ("", "{0}/", "../{0}/")  # --images may name the folder of all parts, or that of another
    templates = [f"{folder.format(part)}COCO_{part}_{{:0>12}}.jpg" for folder in folders for part in parts]
    templates += ["{:0>12}.jpg", "{}.jpg"]
    locator = Locator((Path(),))
    first_error = None
    for template in templates:
        probes = [Row(template.format(row.source)) for row in rows[:: max(1, len(rows) // _PROBES)]]
        try:
            if not is_stored:
                locator = find_locator(probes, path, options.images, secondary)
        except UncertainPlaceError as error:
            first_error = first_error or error
        if any((is_stored or locator.has)(probe.source) for probe in probes):
            return template, locator
    if first_error is not None:
        raise first_error
    return templates[0], locator
