"""The object that `diptych.load` returns for a grounded model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diptych.errors import InputError
from diptych.indexing.store import Index
from diptych.methods.ground.chat import Conversation, Listener, Reply, reply_to
from diptych.methods.ground.config import ReplyOptions
from diptych.methods.ground.inference import GroundedInference
from diptych.methods.ground.shape import GROUNDED
from diptych.methods.ground.turns import Message, turn_of

Folder = str | os.PathLike[str]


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
        if isinstance(messages, str) or not isinstance(messages, Sequence):
            raise InputError("chat_batch takes a list of messages. For one, use chat.")
        first = self.conversation(index, **options)
        conversations = [Conversation(self, first.index, first.options) for _ in messages]
        return reply_to(conversations, [turn_of(message, self.look) for message in messages])

    def conversation(self, index: Folder | None = None, **options: Any) -> Conversation:
        """`options` are flags of `diptych chat`, such as `picture` and `sample`."""
        return Conversation(self, None if index is None else Index(Path(index)), ReplyOptions.parse(options))
