"""What an index's columns hold, for building filters."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import pyarrow.compute as pc

from diptych.indexing.cells import BOOLEAN, DATE, NUMBER, TEXT, Form
from diptych.indexing.filters import StoredNames
from diptych.indexing.store import Index

MOST_VALUES = 500
_LONGEST_VALUE = 200


@dataclass(frozen=True)
class Column:
    name: str
    kind: str  # number, date, boolean or text
    least: str | None  # of a number or a date, as a condition writes it
    greatest: str | None
    values: list[str]  # of a text, the commonest first


def describe_column(index: Index, name: str) -> Column:
    """A column that cannot be compared, such as one of ambiguous dates, counts as text."""
    manifest = index.typed_manifest()
    kind = kind_of(manifest.forms.get(name, ()))
    stored = StoredNames.of(name)
    with index.reading() as (_, query):
        if kind in (NUMBER, DATE):
            ends = pc.min_max(query.select([stored.number]).to_arrow()[stored.number]).as_py()
            return Column(name, kind, _written(ends["min"], kind), _written(ends["max"], kind), [])
        texts = pc.list_flatten(query.select([stored.texts]).to_arrow()[stored.texts])
    counts = pc.value_counts(texts.filter(pc.less_equal(pc.utf8_length(texts), _LONGEST_VALUE)))
    commonest = counts.sort("descending", by="counts")[:MOST_VALUES]
    return Column(name, kind, None, None, commonest.field("values").to_pylist())


def kind_of(forms: tuple[str, ...]) -> str:
    parsed = [Form.parse(form) for form in forms if form]
    kinds = {form.kind for form in parsed} - {TEXT}
    units = {form.unit for form in parsed} - {""}
    return kinds.pop() if len(kinds) == 1 and kinds <= {NUMBER, DATE, BOOLEAN} and len(units) <= 1 else TEXT


def texts_by_key(index: Index, name: str) -> dict[str, set[str]]:
    """What a column says of each image that it says anything of."""
    index.typed_manifest()
    stored = StoredNames.of(name).texts
    with index.reading() as (_, query):
        rows = query.select(["key", stored]).to_arrow().to_pydict()
    texts: dict[str, set[str]] = {}
    for key, row_texts in zip(rows["key"], rows[stored], strict=True):
        if row_texts:
            texts.setdefault(key, set()).update(row_texts)
    return texts


def _written(value: float | None, kind: str) -> str | None:
    if value is None:
        return None
    return f"{value:.15g}" if kind == NUMBER else (datetime(1970, 1, 1) + timedelta(seconds=value)).date().isoformat()
