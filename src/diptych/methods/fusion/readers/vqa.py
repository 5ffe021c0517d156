"""VQA v2: a file of questions, with the file of their annotations beside it."""

import re
from collections.abc import Callable
from pathlib import Path

from diptych.data.config import DataOptions
from diptych.data.details import Details
from diptych.data.rows import BadCellError, Listing, Row, clean
from diptych.data.sources.locating import Locator, UncertainPlaceError, find_locator
from diptych.data.tables.opening import read_side_table
from diptych.data.tables.table import Table
from diptych.data.tables.to_rows import one_text
from diptych.errors import InputError
from diptych.methods.fusion.readers.answers import soft_scores, vqa_name

_PROBES = 24


def list_vqa(
    table: Table, path: Path, options: DataOptions, secondary: bool, is_stored: Callable[[str], bool] | None
) -> Listing:
    if "question" not in table.columns:
        raise InputError(f"{path} has VQA's annotations. Pass the file of questions, and keep this one beside it.")
    beside = path.with_name(path.name.replace("OpenEnded_", "").replace("questions", "annotations"))
    votes = _votes(beside) if beside != path and beside.is_file() else None
    rows = []
    for number, cells in table.select([table.columns.index(one) for one in ("question_id", "image_id", "question")]):
        try:
            question_id, image, question = map(one_text, cells)
        except BadCellError as error:
            raise InputError(f"{path}, item {number} {error}.") from error
        details = Details(question_id, "vqa", answers=soft_scores(votes.get(question_id, ()) if votes else ()))
        rows.append(Row(image, clean(question), line=number, details=details))
    name, locator = _naming(rows, path, options, secondary, is_stored)
    for row in rows:
        row.source = name.format(row.source)
    roles = frozenset({"image", "text"} | ({"answer"} if votes else set()))
    hint = f"Its answers are looked for in {beside.name}, beside it."
    description = f"VQA v2{f' with {beside.name}' * bool(votes)}{locator.description}"
    return Listing(rows, roles, description, hint, locator, "item", [*table.remarks, *locator.remarks], [path, beside])


def _votes(path: Path) -> dict[str, list[str]]:
    table = read_side_table(path, len)
    try:
        records = table.select([table.columns.index(one) for one in ("question_id", "answers")])
        return {question: [vqa_name(one["answer"]) for one in answers] for _, (question, answers) in records}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"In {path}, each annotation needs a question_id, and answers with an 'answer'.") from error


def _naming(
    rows: list[Row], path: Path, options: DataOptions, secondary: bool, is_stored: Callable[[str], bool] | None
) -> tuple[str, Locator]:
    """The files give only an image's number, and COCO's releases have named it in several ways."""
    found = re.search(r"(train|val|test)(?:-dev)?(20\d\d)", path.name)
    parts = ["".join(found.groups())] if found else ["train2014", "val2014", "test2015"]
    folders = ("", "{0}/", "../{0}/")  # --images may name the folder of all parts, or that of another
    names = [f"{folder.format(part)}COCO_{part}_{{:0>12}}.jpg" for folder in folders for part in parts]
    names += ["{:0>12}.jpg", "{}.jpg"]
    locator, warning = Locator((Path(),)), None
    for name in names:
        probes = [Row(name.format(row.source)) for row in rows[:: max(1, len(rows) // _PROBES)]]
        try:
            locator = locator if is_stored else find_locator(probes, path, options.images, secondary)
        except UncertainPlaceError as error:
            warning = warning or error
        if any((is_stored or locator.has)(one.source) for one in probes):
            return name, locator
    if warning is not None:
        raise warning
    return names[0], locator
