"""A conversation's turns, and the tokens that they become."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from diptych.data.media.images import ImageLike, ImageRef
from diptych.data.text.tidying import tidy
from diptych.errors import InputError
from diptych.methods.ground.sequences import Ids, Script
from diptych.shared.chat.messages import Message, parts_of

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
    cleaned = parts_of(message, tidy)
    images = [item for item in cleaned if isinstance(item, ImageRef)]
    seen = map(Seen, (image.key for image in images), look(list(images)))
    parts = [item if isinstance(item, str) else next(seen) for item in cleaned]
    is_question = isinstance(parts[-1], str) and parts[-1].endswith(("?", "？", "؟"))
    return Turn(parts, "question" if is_question else "user")


def context_of(script: Script, turns: Sequence[Turn], room: int, awaits_reply: bool = True) -> Context:
    """One start token, before the first text. What does not fit into `room` tokens goes, oldest first."""
    parts = _parts(turns, bool(script.prompt))
    texts = iter(script.lm.words.ids([part for part in parts if isinstance(part, str)]))
    pieces: list[Ids | Seen] = [next(texts) if isinstance(part, str) else part or script.prompt for part in parts]
    if awaits_reply and isinstance(pieces[-1], Seen):
        pieces.append(script.prompt)
    latest = [part for part in turns[-1].parts if isinstance(part, Seen)]
    pieces, dropped = _within(pieces, room - len(script.start), script.config.visual_tokens, latest)
    ids: Ids = []
    seen = list[Seen]()
    start = script.start
    for piece in pieces:
        if isinstance(piece, Seen):
            ids += script.image(len(seen))
            seen.append(piece)
        else:
            ids = ids + start + piece
            start = []
    embeddings = (
        torch.stack([image.embedding for image in seen]) if seen else torch.zeros(0, script.config.picture_width)
    )
    return Context(ids, embeddings, [image.key for image in seen], dropped)


def _within(
    pieces: list[Ids | Seen], room: int, image_size: int, latest: Sequence[Seen]
) -> tuple[list[Ids | Seen], int]:
    """With the tokens that were dropped. The message's own images stay, as far as they leave half of the room."""
    spared = set(map(id, latest[::-1][: max(1, room // 2 // image_size)]))
    total = sum(image_size if isinstance(piece, Seen) else len(piece) for piece in pieces)
    kept = list[Ids | Seen]()
    excess = total - room
    for piece in pieces:
        if excess <= 0 or id(piece) in spared:
            kept.append(piece)
        elif isinstance(piece, Seen):
            excess -= image_size
        else:
            if len(piece) > excess:
                kept.append(piece[excess:])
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
                follows_text = parts and (isinstance(parts[-1], str) or (parts[-1] is None and has_prompt))
                if not follows_text:
                    gap = ""
                elif is_question or (place == 0 and turn.role != "model"):
                    gap = "\n"
                else:
                    gap = " " if part[0].isalnum() else ""
                part = gap + (_QUESTION.format(part) if is_question else part)
            parts.append(part)
    return parts
