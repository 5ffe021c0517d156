"""A text-only language model's replies with text and images, to one conversation or to a batch of them."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from diptych.data.media.images import as_image_ref
from diptych.data.text.tidying import tidy
from diptych.engine.randomness import generator
from diptych.files import digest
from diptych.indexing.store import Index
from diptych.methods.ground.config import ReplyOptions
from diptych.methods.ground.decoding import USUAL_NO_REPEAT, Draft, write_replies
from diptych.methods.ground.gallery import Gallery
from diptych.methods.ground.inference import GroundedInference
from diptych.methods.ground.turns import Context, Seen, Turn, context_of, turn_of
from diptych.shared.chat.messages import History, Listener, Message, Reply

_REPLIES_AT_ONCE = 32
_USUAL_LENGTH = 48
_USUAL_CONTEXT = 2048


class Conversation:
    """`say` and `reset` are public."""

    def __init__(self, model: GroundedInference, index: Index | None, options: ReplyOptions) -> None:
        self.model = model
        self.options = options.with_defaults(max_length=_USUAL_LENGTH, no_repeat=USUAL_NO_REPEAT)
        self.options.check_reply()
        options.require("it belongs to a vision-language model", False, "system")
        self.gallery = Gallery(model, index, options)
        self.turns: list[Turn] = []

    def say(self, message: Message, on_part: Listener | None = None) -> Reply:
        """`on_part` gets each piece of text and each image as soon as it is there."""
        return reply_to([self], [turn_of(message, self.model.look_again)], on_part)[0]

    def say_each(self, messages: Sequence[Message]) -> list[Reply]:
        """Each begins a conversation of its own."""
        conversations = [copy.copy(self) for _ in messages]
        for conversation in conversations:
            conversation.reset()
        return reply_to(conversations, [turn_of(message, self.model.look) for message in messages])

    def recall(self, history: History) -> None:
        """In place of its own. An earlier reply may have been empty."""
        self.reset()
        for role, parts in history:
            turn = turn_of(parts, self.model.look_again) if parts else Turn([])
            self.turns.append(turn if role == "user" else replace(turn, role="model"))

    def reset(self) -> None:
        self.turns = []


class _Answer:
    """One reply in the making."""

    def __init__(self, conversation: Conversation, turn: Turn, on_part: Listener | None) -> None:
        self._conversation = conversation
        self._model = conversation.model
        self._on_part = on_part
        self._turn = turn
        self._said = list[str | Seen]()
        self._streamed = ""
        self._blocks_shown = 0
        self.reply = Reply()
        self.is_to_a_question = turn.role == "question"
        turns = [*conversation.turns, turn]
        options = conversation.options
        script = self._model.script
        self._shown_keys = {part.key for earlier in turns for part in earlier.parts if isinstance(part, Seen)}
        limit = min(options.max_context or _USUAL_CONTEXT, script.lm.positions)
        self.context: Context = context_of(
            script, turns, limit - (options.max_length or 0) - options.max_pictures * len(script.block)
        )
        if self.context.dropped:
            self.reply.notes.append(
                f"The conversation is too long, so its first {self.context.dropped:,} tokens are left out."
            )
        # The draws depend on the conversation, and not on its batch.
        self.random = generator(options.seed, "chat", int(digest(repr(self.context.ids), *self.context.keys), 16))

    def grow(self, draft: Draft) -> None:
        if len(draft.blocks) > self._blocks_shown:
            self._end_text(draft.texts[-2])
            self._blocks_shown += 1
            self._show(draft.blocks[-1][None])
        elif self._on_part is not None:
            self._stream(self._text(draft.texts[-1]))

    def finish(self, draft: Draft) -> Reply:
        self._end_text(draft.texts[-1])
        self._conversation.turns += [self._turn, Turn(self._said, "model")]
        return self.reply

    def _text(self, ids: Sequence[int]) -> str:
        """A lone full stop only finishes the user's sentence."""
        return tidy(self._model.script.lm.words.text(ids)).lstrip(".,;:!? ")

    def _stream(self, text: str) -> None:
        if self._on_part is not None and text.startswith(self._streamed) and text != self._streamed:
            self._on_part(text[len(self._streamed) :])
            self._streamed = text

    def _end_text(self, ids: Sequence[int]) -> None:
        if text := self._text(ids):
            self._stream(text)
            self.reply.parts.append(text)
            self._said.append(text)
        self._streamed = ""

    def _show(self, states: Tensor) -> None:
        images = self._conversation.gallery.images_for(states, self._shown_keys, self.random, self.reply.notes)
        for shown in images:
            # In later turns the model sees what it has shown.
            image = as_image_ref(shown.image)
            self._said.append(Seen(image.key, self._model.look([image])[0]))
            self._shown_keys.add(image.key)
            self.reply.parts.append(shown)
            if self._on_part is not None:
                self._on_part(shown)


@torch.no_grad()
def reply_to(
    conversations: Sequence[Conversation], turns: Sequence[Turn], listener: Listener | None = None
) -> list[Reply]:
    """The conversations have the same model, index and options."""
    replies: list[Reply] = []
    for start in range(0, len(turns), _REPLIES_AT_ONCE):
        batch = slice(start, start + _REPLIES_AT_ONCE)
        answers = [_Answer(*pair, listener) for pair in zip(conversations[batch], turns[batch], strict=True)]
        replies += map(_Answer.finish, answers, _drafts(conversations[0], answers))
    return replies


def _drafts(first: Conversation, answers: Sequence[_Answer]) -> list[Draft]:
    model = first.model
    options = first.options
    draws = [answer.random.random((options.max_length or 0) + options.max_pictures, np.float32) for answer in answers]
    return write_replies(
        model.script,
        model.network.eval(),
        [model.embedded(answer.context) for answer in answers],
        torch.from_numpy(np.stack(draws)),
        options,
        first.gallery.shows,
        lambda number, draft: answers[number].grow(draft),
        {number for number, answer in enumerate(answers) if answer.is_to_a_question},
    )
