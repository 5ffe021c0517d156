"""A user's message, and a model's reply."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL.Image import Image

from diptych.data.media.images import ImageLike, ImageRef, as_image_ref, open_image
from diptych.errors import InputError

MOST_CHARACTERS = 1_000_000  # of a message
MOST_PARTS = 1000
Item = str | os.PathLike[str] | Image | ImageRef  # A string is always text.
Message = Item | Sequence[Item]
Said = tuple[Literal["user", "model"], Sequence[str | ImageRef]]
History = Sequence[Said]


@dataclass(frozen=True)
class Shown:
    """An image in a reply. A generated one has no `source`."""

    source: str | None
    score: float  # the cosine of the retrieval heads
    columns: dict[str, Any]
    image: ImageLike = field(repr=False)
    id: str | None = None  # in its index

    def open(self) -> Image:
        return open_image(self.image)


@dataclass
class Reply:
    parts: list[str | Shown] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return " ".join(part for part in self.parts if isinstance(part, str))

    @property
    def pictures(self) -> list[Shown]:
        return [part for part in self.parts if isinstance(part, Shown)]


Listener = Callable[[str | Shown], None]


def parts_of(message: Message, clean: Callable[[str], str] = str.strip) -> list[str | ImageRef]:
    items = [message] if isinstance(message, str) or not isinstance(message, Sequence) else list(message)
    if len(items) > MOST_PARTS or sum(len(item) for item in items if isinstance(item, str)) > MOST_CHARACTERS:
        raise InputError(f"A message has at most {MOST_PARTS:,} parts and {MOST_CHARACTERS:,} characters.")
    cleaned = (clean(item) if isinstance(item, str) else as_image_ref(item) for item in items)
    if not (parts := [part for part in cleaned if part != ""]):
        raise InputError("The message is empty. Give a text or an image.")
    return parts


def check_messages(messages: Sequence[Message]) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise InputError("chat_batch takes a list of messages. For one, use chat.")


def check_question(text: object, choices: Sequence[str], clean: Callable[[str], str] = str.strip) -> None:
    if not isinstance(text, str) or not clean(text):
        raise InputError("The question must be a text, and not an empty one.")
    are_texts = not isinstance(choices, str) and all(isinstance(choice, str) for choice in choices)
    if not are_texts or len(set(map(clean, choices)) - {""}) < len(choices):
        raise InputError("The choices must be a list of different texts, none of them empty.")
