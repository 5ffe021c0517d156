"""From a conversation to the text that a model reads, through its own chat template, and from tokens back to text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import torch
from PIL.Image import Image
from torch import Tensor

from diptych.data.media.images import ImageRef, open_frames, open_image
from diptych.errors import InputError, first_line
from diptych.files import digest

Ids = list[int]
_SMALLEST_SIDE = 3072  # A larger image may be decoded at a reduced size.
_WORD_JOINER = "\u2060"  # invisible
_STAND_IN = "Zebra"  # for a reply


@dataclass(frozen=True)
class Still:
    """An image, or one of a video's frames."""

    image: ImageRef
    frame: int = 0
    frames: int = 1

    @property
    def key(self) -> str:
        image = self.image
        return digest(image.key, f"{self.frame} of {self.frames}") if image.is_video else image.cache_key

    def open(self) -> Image:
        if self.image.is_video:
            return _frames_of(self.image, self.frames)[self.frame]
        return open_image(self.image, _SMALLEST_SIDE)


_frames_of = lru_cache(maxsize=1)(open_frames)


def stills_of(image: ImageRef, frames: int) -> list[Still]:
    return [Still(image, frame, frames) for frame in range(frames)] if image.is_video else [Still(image)]


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant"]
    parts: Sequence[str | Still]


@dataclass(frozen=True)
class Prompt:
    text: str  # with a marker for each image, up to where the reply begins
    stills: tuple[Still, ...]
    reply: tuple[int, ...] = ()  # to be scored, or to go on from


class Template:
    def __init__(self, processor: Any, end_ids: Sequence[int | None], image_id: int | None) -> None:
        """The model ends a reply with any of `end_ids`, and an image's embeddings replace its tokens of `image_id`."""
        self._processor = processor
        self._tokenizer = tokenizer = processor.tokenizer
        self.image_id = image_id
        special = {token: entry.content for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
        names = {*special.values(), str(getattr(processor, "image_token", ""))} - {""}
        self._special_names = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
        asked = [Turn("user", ["Hello"])]
        self._context = self.prompt(asked).text
        before, _, after = self._rendered([*asked, Turn("assistant", [_STAND_IN])], False).rpartition(_STAND_IN)
        self._gap = before.removeprefix(self._context) if before.startswith(self._context) else ""
        closing = [token for token in self.ids(after) if token in special][:1]
        ends = [token for token in (*closing, *end_ids, tokenizer.eos_token_id) if token is not None]
        self.end, *self.other_ends = dict.fromkeys(ends)

    def prompt(self, turns: Sequence[Turn], reply: Sequence[int] = ()) -> Prompt:
        stills = tuple(part for turn in turns for part in turn.parts if isinstance(part, Still))
        return Prompt(self._rendered(turns, True), stills, tuple(reply))

    def reply_ids(self, text: str) -> Ids:
        """As they follow the prompt, without the end token."""
        context = self.ids(self._context)
        reply = self._gap + self._as_text(text)
        whole = self.ids(self._context + reply)
        return whole[len(context) :] if whole[: len(context)] == context else self.ids(reply)

    def adds_start(self, text: str) -> bool:
        """Whether the tokenizer may add its start token. Some templates write it themselves."""
        return not (self._tokenizer.bos_token and text.startswith(self._tokenizer.bos_token))

    def prompt_ids(self, text: str) -> Ids:
        return self.ids(text, self.adds_start(text))

    def text(self, ids: Sequence[int], keeps_special: bool = False) -> str:
        options = {"skip_special_tokens": not keeps_special, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(list(ids), **options))

    def choosable(self, logits: Tensor) -> Tensor:
        """[...,V] in which `end` stands for every end token, and an image's token cannot be written."""
        logits = logits.to(torch.float32, copy=True)
        logits[..., self.end] = logits[..., [self.end, *self.other_ends]].amax(-1)
        banned = [token for token in (*self.other_ends, self.image_id) if token is not None]
        logits[..., [token for token in banned if token < logits.shape[-1]]] = -torch.inf
        return logits

    def ids(self, text: str, adds_special: bool = False) -> Ids:
        return list(self._tokenizer(text, add_special_tokens=adds_special, verbose=False)["input_ids"])

    def _rendered(self, turns: Sequence[Turn], awaits_reply: bool) -> str:
        def content(part: str | Still) -> dict[str, str]:
            return {"type": "text", "text": self._as_text(part)} if isinstance(part, str) else {"type": "image"}

        messages = [{"role": turn.role, "content": list(map(content, turn.parts))} for turn in turns]
        try:
            return str(self._processor.apply_chat_template(messages, add_generation_prompt=awaits_reply))
        except Exception as error:  # A template raises what it likes.
            raise InputError(f"The model's chat template refuses this conversation: {first_line(error)}") from error

    def _as_text(self, text: str) -> str:
        """A special token's name in a user's text is only text."""
        text = text.encode(errors="replace").decode()
        return self._special_names.sub(lambda name: name[0][0] + _WORD_JOINER + name[0][1:], text)
