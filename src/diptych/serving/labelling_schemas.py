"""The bodies of the routes that label, review and train."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from diptych.serving.schemas import MOST_HITS, Body, Hit, Id, Notes, Progress, Short
from diptych.workbench.bench import Show
from diptych.workbench.reviewing import Finding, Kind
from diptych.workbench.workspace import MOST_CLASSES

MOST_AT_ONCE = 10_000  # images


class LabelRequest(Body):
    labels: dict[Id, Short | None] = Field(max_length=MOST_AT_ONCE, description="By id. Null removes a label.")


class ImportRequest(Body):
    column: Short


class ClassesRequest(Body):
    names: list[Short] = Field(max_length=MOST_CLASSES)


class RenameRequest(Body):
    name: Short
    to: Short | None = Field(description="Another class's name joins the two. Null removes the class and its labels.")


class UndoRequest(Body):
    change: Short


class QueueRequest(Body):
    show: Show = "useful"
    label: Short | None = Field(None, description="The class that is suggested, or that the images have.")
    top: int = Field(24, ge=1, le=MOST_HITS)
    skip: list[Id] = Field([], max_length=MOST_AT_ONCE)
    ids: list[Id] | None = Field(None, max_length=MOST_HITS, description="These images, in place of a choice.")


class DecisionRequest(Body):
    finding: Id
    decisions: list[Literal["keep", "leave out", "relabel"]] = Field(
        max_length=MOST_AT_ONCE, description="One for each of its images."
    )


class Change(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    summary: str


class State(BaseModel):
    folder: str
    classes: list[tuple[str, int]] = Field(description="Each with its number of labels.")
    last_change: Change | None
    can_train: bool
    training: Progress
    auditing: Progress


class Changed(State):
    change: Change | None = Field(description="What undoes this request. Null if it has changed nothing.")
    notes: Notes


class Undone(Changed):
    ids: list[str] = Field(description="Some of the images whose labels are as before.")


class Card(Hit):
    is_left_out: bool
    label: str | None
    suggested: str | None


class Queue(BaseModel):
    hits: list[Card]


class Decided(Finding):
    decisions: list[str | None]


class Findings(BaseModel):
    is_audited: bool
    counts: dict[Kind, tuple[int, int]] = Field(description="Of each kind, the open findings and all of them.")
    findings: list[Decided]
    not_checked: dict[str, str]


class Run(BaseModel):
    folder: str | None
    result: dict[str, Any] | None = Field(description="Of what `train classifier --json` prints, the verdict's keys.")
