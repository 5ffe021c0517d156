"""What a row for a fusion model has beside its image, text and label."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Task = Literal["pretrain", "match", "vqa", "choice", "classify"]
Layout = Literal["", "vqa", "vcr", "memes"]  # a benchmark's files, which have a submission format
Box = tuple[float, ...]  # left, top, right, bottom: in pixels, or as fractions of the image if none is above 1
MOST_BOXES = 1000
MOST_CHOICES = 1000


@dataclass(frozen=True, slots=True)
class Mention:
    """A word that points at one of the row's boxes."""

    box: int
    name: str


Text = tuple[str | Mention | tuple[int, ...], ...]  # of words, or of tokens that are already numbers


@dataclass(frozen=True, slots=True)
class Details:
    id: str = ""
    layout: Layout = ""
    language: str = ""
    text: Text = ()  # if it is more than the plain caption
    answers: tuple[tuple[str, float], ...] = ()  # with their soft scores, best first
    choices: tuple[Text, ...] = ()
    choice: int | None = None
    rationales: tuple[Text, ...] = ()
    rationale: int | None = None
    translation: Text = ()
    alignment: tuple[tuple[int, int], ...] = ()  # parts of the text and of its translation
    knowledge: Text = ()
    graph_key: str = ""  # of the file's content
    graph: Path | None = field(default=None, repr=False)
    boxes: tuple[Box, ...] = ()
    given_regions: str = ""  # their name in a store, if it is not the image's


NO_DETAILS = Details()


def plain(text: Text) -> str:
    """Tokens are shown as their numbers."""
    return " ".join(map(_plain_part, text))


def _plain_part(part: str | Mention | tuple[int, ...]) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mention):
        return f"{part.name}{part.box}"
    return str(list(part))
