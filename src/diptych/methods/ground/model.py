"""The object that `diptych.load` returns for a grounded model."""

import copy
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from diptych.data.media.images import ImageLike, ImageRef, as_image_ref
from diptych.data.media.video import USUAL_FRAMES
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.indexing.store import Index
from diptych.methods.ground.chat import Conversation
from diptych.methods.ground.config import ReplyOptions
from diptych.methods.ground.inference import GroundedInference
from diptych.methods.ground.language import LanguageModel
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.opening import SightedLanguageModel
from diptych.methods.ground.shape import GROUNDED
from diptych.methods.ground.sighted_chat import SightedConversation
from diptych.methods.ground.turns import Context
from diptych.models.decoding import Rules
from diptych.models.decoding_options import DecodingOptions
from diptych.shared.chat.messages import Item, Listener, Message, Reply, check_messages
from diptych.shared.recent import Recent
from diptych.shared.vlm.model import VisionLanguageModel

Folder = str | os.PathLike[str]
_LONGEST_DESCRIPTION = 48
_DESCRIPTIONS_KEPT = 100_000


class Grounded(GroundedInference):
    """Reads images among texts, and answers with both.

    `chat`, `chat_batch`, `conversation`, `caption`, `ask`, `log_likelihood` and the two `embed_` methods are public.
    """

    KIND = GROUNDED

    def chat(
        self, message: Message, index: Folder | None = None, on_part: Listener | None = None, **options: Any
    ) -> Reply:
        """A message is a text, an image or a list of these. A string is always text, so a file is a `Path`."""
        return self.conversation(index, **options).say(message, on_part)

    def chat_batch(self, messages: Sequence[Message], index: Folder | None = None, **options: Any) -> list[Reply]:
        """A reply to each, as `chat` would give it."""
        check_messages(messages)
        return self.conversation(index, **options).say_each(messages)

    def conversation(self, index: Folder | None = None, **options: Any) -> Conversation | SightedConversation:
        """`options` are flags of `diptych chat`, such as `picture` and `sample`."""
        return self.open_conversation(None if index is None else Index(Path(index)), ReplyOptions.parse(options))

    def open_conversation(self, index: Index | None, options: ReplyOptions) -> Conversation | SightedConversation:
        return Conversation(self, index, options)


class SightedGrounded(Grounded):
    """On a vision-language model, which sees and writes as it does alone. The heads only find and generate images."""

    def __init__(self, network: GroundNetwork, lm: SightedLanguageModel, encoder: FrozenEncoder, frames: int) -> None:
        super().__init__(network, lm, encoder, frames)
        self._vlm = lm.vlm
        self._descriptions = Recent[list[str]](_DESCRIPTIONS_KEPT)

    @property
    def vlm(self) -> VisionLanguageModel:
        model = copy.copy(self._vlm)
        model.frames = self.frames
        return model

    def asked_with(self, tiles: int | None, instruction: str | None) -> "SightedGrounded":
        model = copy.copy(self)
        model._vlm = self._vlm.asked_with(tiles, instruction)
        model._descriptions = Recent(_DESCRIPTIONS_KEPT)
        return model

    def open_conversation(self, index: Index | None, options: ReplyOptions) -> SightedConversation:
        return SightedConversation(self, self.vlm, self.in_words, index, options)

    def rules(self, options: DecodingOptions) -> Rules:
        return self.vlm.rules(options)

    def captions_of(self, items: Sequence[ImageLike], options: DecodingOptions) -> list[str]:
        return self.vlm.captions_of(items, options)

    def ask(self, image: ImageLike, text: str, choices: Sequence[str] = ()) -> list[tuple[str, float]]:
        return self.vlm.ask(image, text, choices)

    def answers(self, images: Sequence[ImageLike], questions: Sequence[str]) -> list[tuple[str, float]]:
        return self.vlm.answers(images, questions)

    def best_choices(
        self, images: Sequence[ImageLike], questions: Sequence[str], choices: Sequence[Sequence[str]]
    ) -> list[tuple[str, float]]:
        return self.vlm.best_choices(images, questions, choices)

    def log_likelihood(self, message: Message) -> float:
        return self.vlm.log_likelihood(message)

    def story_context(self, items: Sequence[Item]) -> Context:
        return self.text_contexts([self.in_words(items)])[0]

    def in_words(self, items: Sequence[Item]) -> str:
        """The heads have learned from captions, so an image stands as the model's own description of it."""

        def described(image: ImageRef) -> str:
            write = partial(self.vlm.caption, [image], beams=1, max_length=_LONGEST_DESCRIPTION)
            return self._descriptions.get((image.key, self.frames), write)[0]

        return " ".join(item if isinstance(item, str) else described(as_image_ref(item)) for item in items)


def grounded_on(
    network: GroundNetwork, lm: LanguageModel, encoder: FrozenEncoder, frames: int = USUAL_FRAMES
) -> Grounded:
    if isinstance(lm, SightedLanguageModel):
        return SightedGrounded(network, lm, encoder, frames)
    return Grounded(network, lm, encoder, frames)
