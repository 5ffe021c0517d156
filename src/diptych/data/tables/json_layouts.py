"""The layouts in which one JSON object holds a table."""

from typing import Any

from diptych.data.media.images import MEDIA_SUFFIXES
from diptych.data.rows import SPLITS
from diptych.data.tables.table import Table, table_of_objects
from diptych.errors import InputError

Objects = list[dict[str, Any]]


def table_of_document(document: dict[str, Any], name: str) -> Table:
    lists = {key: value for key, value in document.items() if value and _is_objects(value)}
    rows: Objects
    if "images" in lists and _is_objects(document.get("annotations")):
        rows = _coco(document, name)
        kind = "COCO annotations"
    elif "sentences" in lists.get("images", [{}])[0]:
        rows = [_karpathy(image) for image in lists["images"]]
        kind = "Karpathy JSON"
    elif any(key.lower().endswith(MEDIA_SUFFIXES) for key in document):
        values = (value if isinstance(value, dict) else {"caption": value} for value in document.values())
        rows = [value | {"image": key} for key, value in zip(document, values, strict=True)]
        kind = "JSON by image"
    elif isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        rows = _split_frame(document, name)
        kind = "JSON with columns and data"
    elif len(lists) == 1:
        ((key, rows),) = lists.items()
        kind = f"the JSON list '{key}'"
    elif lists:
        if not all(key.lower() in SPLITS for key in lists):
            raise InputError(f"{name} has several lists: {', '.join(map(repr, lists))}. Save one of them as a file.")
        rows = [row | {"split": key} for key, part in lists.items() for row in part]
        kind = "JSON lists by split"
    else:
        rows = _from_columns(document, name)
        kind = "a JSON object"
    columns = dict.fromkeys(key for row in rows for key in row)
    return table_of_objects(lambda: enumerate(rows, start=1), columns, kind, "item")


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _coco(document: dict[str, Any], name: str) -> Objects:
    """A row for each caption. A file of boxes gives each image the classes that it shows."""
    files = {str(image.get("id")): image.get("file_name") for image in document["images"]}
    if len(files) < len(document["images"]):
        raise InputError(f"{name} gives several images the same id, so their captions cannot be told apart.")
    categories = document["categories"] if _is_objects(document.get("categories")) else []
    classes = {str(category.get("id")): category.get("name") for category in categories}
    rows: Objects = []
    seen: set[tuple[str, str]] = set()
    for annotation in document["annotations"]:
        image = str(annotation.get("image_id"))
        category = str(annotation.get("category_id"))
        if "caption" in annotation or category not in classes:
            rows.append({"image": files.get(image), "caption": annotation.get("caption")})
        elif (image, category) not in seen:
            rows.append({"image": files.get(image), "label": classes[category]})
        seen.add((image, category))
    annotated = {image for image, _ in seen}
    return rows + [{"image": file} for image, file in files.items() if image not in annotated]


def _karpathy(image: dict[str, Any]) -> dict[str, Any]:
    path = "/".join(part for key in ("filepath", "filename") if isinstance(part := image.get(key), str) and part)
    captions = sentences = image.get("sentences")
    if isinstance(sentences, list) and _is_objects(sentences):
        captions = [sentence.get("raw") or " ".join(map(str, sentence.get("tokens") or ())) for sentence in sentences]
    row = {"image": path, "caption": captions}
    if "split" in image:
        row["split"] = image["split"]
    return row


def _split_frame(document: dict[str, Any], name: str) -> Objects:
    columns = [str(column) for column in document["columns"]]
    if not all(isinstance(row, list) and len(row) == len(columns) for row in document["data"]):
        raise InputError(f"In {name}, not every row of 'data' has a cell for each of the {len(columns)} columns.")
    return [dict(zip(columns, row, strict=True)) for row in document["data"]]


def _from_columns(document: dict[str, Any], name: str) -> Objects:
    """Columns as pandas saves them or as lists, rows by their id, or a single row."""
    values = list(document.values())
    if values and all(isinstance(value, dict) for value in values):
        has_image = any(str(cell).lower().endswith(MEDIA_SUFFIXES) for cell in values[0].values())
        if has_image and not any(key.isdecimal() for key in values[0]):
            return values
        ids = dict.fromkeys(key for value in values for key in value)
        return [{column: cells.get(key) for column, cells in document.items()} for key in ids]
    if values and all(isinstance(value, list) for value in values):
        if len({len(value) for value in values}) > 1:
            raise InputError(f"The lists of {name} differ in length, so they are not the columns of a table.")
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [document]
