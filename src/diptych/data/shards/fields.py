"""What a shard's sample says: its image, captions, label and group."""

import json
from typing import Any

from diptych.data.config import DataOptions
from diptych.data.rows import BadCellError, Problem, Row, cell_texts, clean, paired
from diptych.data.shards.archive import Entry
from diptych.data.sources.names import name_of
from diptych.data.tables.columns import usual_field
from diptych.data.text.files import decode
from diptych.errors import InputError, first_line

ORIGIN = "original_hash"  # of the image before `pack` resized it, so that leaks can still be found


def rows_of(entry: Entry, shard: str, options: DataOptions) -> list[Row]:
    """At least one. A column flag names a member's suffix, or a key of the `.json` member."""
    shard_name = name_of(shard).replace("\\", "/").rpartition("/")[2]
    source = f"{shard_name}/{entry.key}"
    try:
        suffix = _image_suffix(entry, options)
        fields = _fields(entry, options.encoding or "utf-8")
        text = options.text_column or (None if options.label_column else _caption_field(entry, fields))
        label = options.label_column or usual_field(fields, "label")
        captions, labels, groups = (cell_texts(fields.get(name or "")) for name in (text, label, options.group))
        by = clean(cell_texts(fields.get(options.by_column or ""))[0])
    except (BadCellError, InputError) as error:
        reason = f"it {error}" if isinstance(error, BadCellError) else str(error).rstrip(".")
        return [Row(source, content=Problem(reason))]
    content = entry.images[suffix]
    group = clean(groups[0])
    origin = str(fields.get(ORIGIN, ""))[:32]
    return [
        Row(f"{source}.{suffix}", *texts, group, content=content, origin=origin, by=by)
        for texts in paired(captions, labels)
    ]


def _image_suffix(entry: Entry, options: DataOptions) -> str:
    if entry.problem:
        raise InputError(entry.problem)
    if options.image_column in entry.images:
        return str(options.image_column)
    if not entry.images:
        raise InputError("no image is beside it; a sample's files must follow one another, as with tar --sort=name")
    # A mask or a depth map is named like seg.png.
    plain = [suffix for suffix in entry.images if "." not in suffix] or list(entry.images)
    if len(plain) > 1:
        raise InputError(f"it has several images ({', '.join(plain)}); choose one with --image-column")
    return plain[0]


def _fields(entry: Entry, encoding: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for suffix, content in sorted(entry.texts.items(), key=lambda member: not member[0].endswith("json")):
        text = decode(content, encoding, f"its .{suffix}")
        if not suffix.endswith("json"):
            fields[suffix] = text
            continue
        try:
            value = json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            raise InputError(f"its .{suffix} is not valid JSON: {first_line(error)}") from error
        if isinstance(value, dict):
            fields |= value
    return fields


def _caption_field(entry: Entry, fields: dict[str, Any]) -> str | None:
    """The .txt member comes first, as for every other reader of shards."""
    texts = [suffix for suffix in entry.texts if suffix.endswith("txt")]
    if "txt" in texts:
        return "txt"
    return usual_field(fields, "text") or (texts[0] if len(texts) == 1 else None)
