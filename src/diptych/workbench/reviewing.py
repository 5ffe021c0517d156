"""An audit's findings as queues to decide on. They are stored, so that a review outlasts its server."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from pydantic import BaseModel, ValidationError

from diptych.commands.config import AuditOptions
from diptych.data.media.images import ImageRef
from diptych.data.workers import default_workers
from diptych.errors import InputError
from diptych.files import digest, read_versioned, write_json
from diptych.indexing.store import Index
from diptych.models.base_encoder import BaseEncoder
from diptych.workbench.jobs import skipped_notes

if TYPE_CHECKING:
    from diptych.auditing.findings import Findings

FORMAT_VERSION = 1
Kind = Literal["duplicates", "label", "caption", "outlier", "poor image"]
KINDS: tuple[Kind, ...] = get_args(Kind)


class FoundImage(BaseModel):
    image: str
    id: str
    width: int
    height: int


class Finding(BaseModel):
    id: str
    kind: Kind
    images: list[FoundImage]  # of duplicates, the best first
    text: str = ""  # the label, the caption, or what is poor
    suggested: str = ""


class Review(BaseModel):
    findings: list[Finding]  # of each kind, the likeliest first
    not_checked: dict[str, str]
    notes: list[str]
    classes: list[str] = []  # that the page had at the time

    @classmethod
    def read(cls, path: Path) -> "Review | None":
        try:
            return cls.model_validate(read_versioned(path, FORMAT_VERSION)) if path.exists() else None
        except ValidationError as error:
            raise InputError(f"{path} is damaged. Delete it, and audit again.") from error

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **self.model_dump()})


def audit_index(index: Index, labels: Mapping[str, str], encoder: BaseEncoder | None) -> Review:
    """`labels`, by their images' keys, go before those of the index's own column."""
    from diptych.auditing.collection import read_index  # A server of ONNX exports imports torch only now.
    from diptych.commands.audit import examine

    dataset, embeddings = read_index(index.folder, AuditOptions())
    samples = [replace(sample, label=labels.get(sample.key, sample.label)) for sample in dataset.samples]
    dataset = replace(dataset, samples=samples, classes=sorted({sample.label for sample in samples} - {""}))
    findings = examine(dataset, embeddings, encoder, default_workers(None))
    not_checked = {title: reason for title, reason in findings.not_checked.items() if title != "Leaks"}
    return Review(findings=list(_queued(findings)), not_checked=not_checked, notes=skipped_notes(dataset.skipped))


def _queued(findings: "Findings") -> Iterator[Finding]:
    images = findings.dataset.images

    def finding(kind: Kind, group: Sequence[ImageRef], text: str = "", suggested: str = "") -> Finding:
        qualities = [findings.qualities[findings.dataset.places[image.key]] for image in group]
        found = [
            FoundImage(image=image.image, id=image.key, width=quality.width, height=quality.height)
            for image, quality in zip(group, qualities, strict=True)
        ]
        name = digest(kind, text, suggested, *(image.image + image.key for image in group))
        return Finding(id=name, kind=kind, images=found, text=text, suggested=suggested)

    for group in findings.duplicates:
        yield finding("duplicates", group)
    for suspect in findings.labels:
        yield finding("label", [images[suspect.place]], suspect.text, suspect.suggested)
    for suspect in findings.captions:
        yield finding("caption", [images[suspect.place]], suspect.text)
    for suspect in findings.outliers:
        yield finding("outlier", [images[suspect.place]])
    for image, problem in zip(images, findings.problems, strict=True):
        if problem:
            yield finding("poor image", [image], problem)
