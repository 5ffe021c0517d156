"""A conversation's turns, and the tokens that they become."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from PIL import Image
from torch import Tensor

from diptych.data.media.images import ImageLike, ImageRef, as_image_ref
from diptych.data.text.tidying import tidy
from diptych.errors import InputError
from diptych.methods.ground.sequences import Ids, Script

MOST_CHARACTERS, MOST_PARTS = 1_000_000, 1000  # of a message
Item = str | os.PathLike[str] | Image.Image | ImageRef  # A string is always text.
Message = Item | Sequence[Item]
_QUESTION = "Q: {}\nA:"


@dataclass(frozen=True)
class Seen:
    key: str
    embedding: Tensor  # the encoder's


@dataclass(frozen=True)
class Turn:
    parts: Sequence[str | Seen]
    role: Literal["user", "question", "model"] = "user"


@dataclass(frozen=True)
class Context:
    ids: Ids
    embeddings: Tensor  # [images,E] in the order of their numbers in `ids`
    keys: list[str]
    dropped: int  # tokens

    def __len__(self) -> int:
        return len(self.ids)


def turn_of(message: Message, look: Callable[[list[ImageLike]], Tensor]) -> Turn:
    """A last text that ends in a question mark is a question."""
    items = [message] if isinstance(message, str) or not isinstance(message, Sequence) else list(message)
    if len(items) > MOST_PARTS or sum(len(one) for one in items if isinstance(one, str)) > MOST_CHARACTERS:
        raise InputError(f"A message has at most {MOST_PARTS:,} parts and {MOST_CHARACTERS:,} characters.")
    found = [tidy(one) if isinstance(one, str) else as_image_ref(one) for one in items]
    images = [one for one in found if isinstance(one, ImageRef)]
    seen = map(Seen, (one.key for one in images), look(list(images)))
    if not (parts := [one if isinstance(one, str) else next(seen) for one in found if one != ""]):
        raise InputError("The message is empty. Give a text or an image.")
    return Turn(parts, "question" if isinstance(parts[-1], str) and parts[-1].endswith(("?", "？", "؟")) else "user")


def context_of(script: Script, turns: Sequence[Turn], room: int, awaits_reply: bool = True) -> Context:
    """One start token, before the first text. What does not fit into `room` tokens goes, oldest first."""
    parts = _parts(turns, bool(script.prompt))
    texts = iter(script.lm.words.ids([one for one in parts if isinstance(one, str)]))
    pieces: list[Ids | Seen] = [next(texts) if isinstance(one, str) else one or script.prompt for one in parts]
    if awaits_reply and isinstance(pieces[-1], Seen):
        pieces.append(script.prompt)
    latest = [one for one in turns[-1].parts if isinstance(one, Seen)]
    pieces, dropped = _within(pieces, room - len(script.start), script.config.visual_tokens, latest)
    ids: Ids = []
    seen, start = list[Seen](), script.start
    for piece in pieces:
        if isinstance(piece, Seen):
            ids += script.image(len(seen))
            seen.append(piece)
        else:
            ids, start = ids + start + piece, []
    embeddings = torch.stack([one.embedding for one in seen]) if seen else torch.zeros(0, script.config.picture_width)
    return Context(ids, embeddings, [one.key for one in seen], dropped)


def _within(
    pieces: list[Ids | Seen], room: int, image_size: int, latest: Sequence[Seen]
) -> tuple[list[Ids | Seen], int]:
    """With the tokens that were dropped. The message's own images stay, as far as they leave half of the room."""
    spared = set(map(id, latest[::-1][: max(1, room // 2 // image_size)]))
    total = sum(image_size if isinstance(one, Seen) else len(one) for one in pieces)
    kept, excess = list[Ids | Seen](), total - room
    for piece in pieces:
        if excess <= 0 or id(piece) in spared:
            kept.append(piece)
        elif isinstance(piece, Seen):
            excess -= image_size
        else:
            kept += [piece[excess:]] * (len(piece) > excess)
            excess -= min(excess, len(piece))
    if excess > 0 or not kept:
        raise InputError("There is no room for the message beside the reply. Lower --max-length.")
    return kept, total - room - excess


def _parts(turns: Sequence[Turn], has_prompt: bool) -> list[str | Seen | None]:
    """Texts get the spacing between them: a reply goes on from its message, and a new message takes a new line.

    None is where the model's prompt stood, before its description of an image.
    """
    parts: list[str | Seen | None] = []
    for turn in turns:
        if turn.role == "model" and parts and isinstance(parts[-1], Seen):
            parts.append(None)
        for place, part in enumerate(turn.parts):
            if isinstance(part, str):
                is_question = turn.role == "question" and place == len(turn.parts) - 1
                gap = "\n" if is_question or (place == 0 and turn.role != "model") else " " * part[0].isalnum()
                part = gap * bool(parts and (isinstance(parts[-1], str) or (parts[-1] is None and has_prompt))) + (
                    _QUESTION.format(part) if is_question else part
                )
            parts.append(part)
    return parts
