"""Replies with text and images, to one conversation or to a batch of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from diptych.data.media.images import ImageLike, UnreadableImageError, as_image_ref, open_image
from diptych.data.text.tidying import tidy
from diptych.engine.randomness import generator
from diptych.errors import InputError
from diptych.files import digest
from diptych.indexing.store import Index, Selection
from diptych.methods.ground.config import OF_PAINTING, ReplyOptions
from diptych.methods.ground.decoding import Draft, write_replies
from diptych.methods.ground.inference import GroundedInference
from diptych.methods.ground.turns import Context, Message, Seen, Turn, context_of, turn_of

_REPLIES_AT_ONCE = 32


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


class Conversation:
    """`say` and `reset` are public."""

    def __init__(self, model: GroundedInference, index: Index | None, options: ReplyOptions) -> None:
        options.check_reply()
        self.model = model
        self.index = index
        self.options = options
        self.turns: list[Turn] = []
        self.retrieves = index is not None and options.source != "generate"
        self.paints = model.painter is not None and options.source != "retrieve"
        options.require("there is no --index", index is not None, "top", "where")
        options.require("the model has no painter", model.painter, *OF_PAINTING)
        options.require("nothing is sampled or painted", options.sample or self.paints, "seed")
        if index is not None:
            index.manifest.require(model.fingerprint, index.folder)
            index.sql_for(Selection(options.where))
        wants_images = (
            options.picture == "force" or options.source != "auto" or options.boost != 1 or options.max_pictures > 1
        )
        if wants_images and not (self.retrieves or self.paints):
            if not model.script.block:
                need = "a model with IMG tokens"
            elif options.source == "generate":
                need = "a model that was trained with --painter"
            else:
                need = "an --index"
            raise InputError(f"Showing an image takes {need}.")

    def say(self, message: Message, on_part: Listener | None = None) -> Reply:
        """`on_part` gets each piece of text and each image as soon as it is there."""
        return reply_to([self], [turn_of(message, self.model.look)], on_part)[0]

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
        limit = min(options.max_context, script.lm.positions)
        self.context: Context = context_of(
            script, turns, limit - options.max_length - options.max_pictures * len(script.block)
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
        conversation = self._conversation
        query = self._model.queries(states)[0].numpy()
        images = self._retrieved(query) if conversation.retrieves else []
        if images and conversation.paints and not self._prefers_retrieval(states, images[0].score):
            images = []
        if not images and conversation.paints:
            images = self._painted(states, query)
        elif not images:
            self.reply.notes.append("The index has no image left to show.")
        for shown in images:
            # In later turns the model sees what it has shown.
            image = as_image_ref(shown.image)
            self._said.append(Seen(image.key, self._model.look([image])[0]))
            self._shown_keys.add(image.key)
            self.reply.parts.append(shown)
            if self._on_part is not None:
                self._on_part(shown)

    def _prefers_retrieval(self, states: Tensor, best_score: float) -> bool:
        network = self._model.network
        if network.config.has_decision_head:
            return bool(network.prefers_retrieval(states))
        return network.config.threshold is None or best_score >= network.config.threshold

    def _painted(self, states: Tensor, query: np.ndarray) -> list[Shown]:
        """The best of the candidates that the safety checker has passed."""
        options = self._conversation.options
        seeds = self.random.integers(2**63, size=options.candidates).tolist()
        candidates = self._model.paint(states.expand(len(seeds), -1, -1), seeds, options)
        passed = [image for image in candidates if image is not None]
        if not passed:
            self.reply.notes.append(
                "The painter's safety checker blacked out the generated image, so none is shown. "
                "Try other words, or another --seed."
            )
            return []
        scores = self._model.embed_images(passed) @ query
        return [Shown(None, float(scores.max()), {}, passed[scores.argmax()])]

    def _retrieved(self, query: np.ndarray) -> list[Shown]:
        """The best matches whose content is new to the conversation, and that can still be read."""
        index = self._conversation.index
        options = self._conversation.options
        retrieved = list[Shown]()
        assert index is not None
        skipped = set(self._shown_keys)
        while len(retrieved) < options.top:
            hits = index.search(
                query, options.top - len(retrieved), Selection(options.where), lambda hit: hit.key in skipped
            )
            if not hits:
                break
            for hit in hits:
                try:
                    if hit.key not in skipped and (image := as_image_ref(hit.content)).key not in skipped:
                        retrieved.append(Shown(hit.image, hit.score, hit.columns, image, hit.key))
                except UnreadableImageError as error:
                    self.reply.notes.append(f"{hit.image} is left out: {error.reason}. Run `diptych index` again.")
                skipped.add(hit.key)
        return retrieved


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
    draws = [answer.random.random(options.max_length + options.max_pictures, np.float32) for answer in answers]
    return write_replies(
        model.script,
        model.network.eval(),
        [model.embedded(answer.context) for answer in answers],
        torch.from_numpy(np.stack(draws)),
        options,
        options.picture != "forbid" and (first.retrieves or first.paints),
        lambda number, draft: answers[number].grow(draft),
        {number for number, answer in enumerate(answers) if answer.is_to_a_question},
    )
