"""An audit's result, its tables and its page."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diptych.auditing.findings import Findings
from diptych.auditing.suspects import Suspect
from diptych.data.dataset import Sample
from diptych.data.media.extents import Extent
from diptych.data.media.images import ImageRef
from diptych.data.tables.columns import fold
from diptych.data.writers.tables import path_from, stream_table
from diptych.files import write_json
from diptych.training.report.rendering import render

FORMAT_VERSION = 1
RESULT_FILE = "audit.json"
PAGE_FILE = "audit.html"


def audit_result(findings: Findings) -> dict[str, Any]:
    images = findings.dataset.images

    def listed(suspects: list[Suspect], **names: str) -> list[dict[str, Any]]:
        return [
            images[suspect.place].names
            | {key: getattr(suspect, name) or None for key, name in names.items()}
            | {"score": round(suspect.score, 6)}
            for suspect in suspects
        ]

    poor = zip(images, findings.problems, findings.qualities, strict=True)
    return {
        "images": len(images),
        "near_duplicates": [[image.name for image in group] for group in findings.duplicates],
        "leaks": [leak.image.names | {"split": leak.split, "same_as": leak.other.name} for leak in findings.leaks],
        "suspect_labels": listed(findings.labels, label="text", suggested="suggested"),
        "suspect_captions": listed(findings.captions, caption="text"),
        "outliers": listed(findings.outliers),
        "poor_images": [
            image.names | {"problem": problem, "width": quality.width, "height": quality.height}
            for image, problem, quality in poor
            if problem
        ],
        "not_checked": findings.not_checked,
        "removed": len(findings.reasons),
        "skipped": [asdict(entry) for entry in findings.dataset.skipped],
    }


def write_audit(draft: Path, folder: Path, findings: Findings, result: dict[str, Any], group_column: str | None) -> str:
    """Into the `draft` of `folder`. Returns the name of the cleaned table."""
    dataset = findings.dataset
    images = dataset.images

    def named(image: ImageRef) -> str:
        return path_from(folder, image)

    def table(name: str, header: list[str], rows: Iterator[tuple[object, ...]]) -> None:
        stream_table(
            draft / f"{name}.csv", dict.fromkeys(header, str), (dict(zip(header, row, strict=True)) for row in rows)
        )

    def suspects(found: list[Suspect], *names: str) -> Iterator[tuple[object, ...]]:
        for suspect in found:
            yield named(images[suspect.place]), *(getattr(suspect, name) for name in names), round(suspect.score, 6)

    numbered = enumerate(findings.duplicates, start=1)
    copies = ((named(image), number, image is group[0]) for number, group in numbered for image in group)
    table("duplicates", ["image", "group", "best"], copies)
    table(
        "leaks",
        ["image", "split", "same_as"],
        ((named(leak.image), leak.split, named(leak.other)) for leak in findings.leaks),
    )
    table("suspect_labels", ["image", "label", "suggested", "score"], suspects(findings.labels, "text", "suggested"))
    table("suspect_captions", ["image", "caption", "score"], suspects(findings.captions, "text"))
    table("outliers", ["image", "score"], suspects(findings.outliers))
    poor = ((named(image), problem) for image, problem in zip(images, findings.problems, strict=True) if problem)
    table("poor_images", ["image", "problem"], poor)
    reasons = findings.reasons
    removed = (
        (named(row.image), row.caption, row.label, reasons[id(row)]) for row in dataset.samples if id(row) in reasons
    )
    table("removed", ["image", "caption", "label", "reason"], removed)
    cleaned = _write_cleaned(draft, folder, [row for row in dataset.samples if id(row) not in reasons], group_column)
    page = render(Path(__file__).with_name("audit.html.jinja"), findings=findings, result=result, cleaned=cleaned)
    (draft / PAGE_FILE).write_bytes(page)
    write_json(draft / RESULT_FILE, {"format_version": FORMAT_VERSION, **result})
    return cleaned


def _write_cleaned(draft: Path, folder: Path, samples: list[Sample], group_column: str | None) -> str:
    """Images that are no files of their own go into the table, which is then Parquet."""
    are_files = all(isinstance(sample.image.location, Path) for sample in samples)
    used = [role for role in ("caption", "label", "split") if any(getattr(sample, role) for sample in samples)]
    others = dict.fromkeys(name for sample in samples for name in sample.cells or ())
    if "split" in used:
        others.pop(next((name for name in others if fold(name) == "split"), ""), None)
    if group_column is not None and not any(fold(name) == fold(group_column) for name in (*used, *others)):
        others[group_column] = None
    # Another column may have a name that a role now needs.
    titles = {name: f"other {name}" if fold(name).rstrip("s") in ("image", *used) else name for name in others}

    def cell(image: ImageRef) -> str | bytes:
        location = image.location
        if isinstance(location, Path):
            return path_from(folder, image) if are_files else location.read_bytes()
        return location.read() if isinstance(location, Extent) else location

    name = "cleaned.csv" if are_files else "cleaned.parquet"

    def row_of(sample: Sample) -> dict[str, object]:
        cells = {group_column or "": sample.group or None, **(sample.cells or {})}
        own = {role: getattr(sample, role) for role in used}
        return {"image": cell(sample.image), **own} | {
            title: _as_text(cells.get(name)) for name, title in titles.items()
        }

    columns: dict[str, type] = {"image": str if are_files else bytes} | dict.fromkeys([*used, *titles.values()], str)
    stream_table(draft / name, columns, map(row_of, samples))
    return name


def _as_text(cell: object) -> str | None:
    return cell if cell is None or isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
