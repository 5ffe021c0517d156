"""Replies with text and images, to one conversation or to a batch of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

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
from diptych.methods.ground.turns import Context, Message, Seen, Turn, context_of, turn_of

if TYPE_CHECKING:
    from diptych.methods.ground.model import Grounded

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

    def __init__(self, model: "Grounded", index: Index | None, options: ReplyOptions) -> None:
        options.check_reply()
        self.model, self.index, self.options = model, index, options
        self.turns: list[Turn] = []
        self.retrieves = index is not None and options.source != "generate"
        self.paints = model.painter is not None and options.source != "retrieve"
        options.require("there is no --index", index is not None, "top", "where")
        options.require("the model has no painter", model.painter, *OF_PAINTING)
        options.require("nothing is sampled or painted", options.sample or self.paints, "seed")
        if index is not None:
            index.manifest.require(model.fingerprint, index.folder)
            index.sql_for(Selection(options.where))
        wants = options.picture == "force" or options.source != "auto" or options.boost != 1 or options.max_pictures > 1
        if wants and not (self.retrieves or self.paints):
            need = "a model that was trained with --painter" if options.source == "generate" else "an --index"
            raise InputError(f"Showing an image takes {need if model.script.block else 'a model with IMG tokens'}.")

    def say(self, message: Message, on_part: Listener | None = None) -> Reply:
        """`on_part` gets each piece of text and each image as soon as it is there."""
        return reply_to([self], [turn_of(message, self.model.look)], on_part)[0]

    def reset(self) -> None:
        self.turns = []


class _Answer:
    """One reply in the making."""

    def __init__(self, conversation: Conversation, turn: Turn, listener: Listener | None) -> None:
        self._conversation, self._model, self._listener = conversation, conversation.model, listener
        self._requested, self._said, self._streamed, self._blocks, self.reply = turn, list[str | Seen](), "", 0, Reply()
        self.is_to_a_question = turn.role == "question"
        turns, options, script = [*conversation.turns, turn], conversation.options, self._model.script
        self._shown = {part.key for one in turns for part in one.parts if isinstance(part, Seen)}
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
        if len(draft.blocks) > self._blocks:
            self._end_text(draft.texts[-2])
            self._blocks += 1
            self._show(draft.blocks[-1][None])
        elif self._listener is not None:
            self._stream(self._text(draft.texts[-1]))

    def finish(self, draft: Draft) -> Reply:
        self._end_text(draft.texts[-1])
        self._conversation.turns += [self._requested, Turn(self._said, "model")]
        return self.reply

    def _text(self, ids: Sequence[int]) -> str:
        """A lone full stop only finishes the user's sentence."""
        return tidy(self._model.script.lm.words.text(ids)).lstrip(".,;:!? ")

    def _stream(self, text: str) -> None:
        if self._listener is not None and text.startswith(self._streamed) and text != self._streamed:
            self._listener(text[len(self._streamed) :])
            self._streamed = text

    def _end_text(self, ids: Sequence[int]) -> None:
        if text := self._text(ids):
            self._stream(text)
            self.reply.parts.append(text)
            self._said.append(text)
        self._streamed = ""

    def _show(self, states: Tensor) -> None:
        conversation, network = self._conversation, self._model.network
        query = self._model.queries(states)[0].numpy()
        found = self._found(query) if conversation.retrieves else []
        if found and conversation.paints and network.config.has_decision_head:
            found *= bool(network.prefers_retrieval(states))
        elif found and conversation.paints and network.config.threshold is not None:
            found *= found[0].score >= network.config.threshold
        if not found and conversation.paints:
            found = self._painted(states, query)
        elif not found:
            self.reply.notes.append("The index has no image left to show.")
        for shown in found:
            # In later turns the model sees what it has shown.
            image = as_image_ref(shown.image)
            self._said.append(Seen(image.key, self._model.look([image])[0]))
            self._shown.add(image.key)
            self.reply.parts.append(shown)
            if self._listener is not None:
                self._listener(shown)

    def _painted(self, states: Tensor, query: np.ndarray) -> list[Shown]:
        """The best of the candidates that the safety checker has passed."""
        options = self._conversation.options
        seeds = self.random.integers(2**63, size=options.candidates).tolist()
        candidates = self._model.paint(states.expand(len(seeds), -1, -1), seeds, options)
        if not (passed := [one for one in candidates if one is not None]):
            self.reply.notes.append(
                "The painter's safety checker blacked out the generated image, so none is shown. "
                "Try other words, or another --seed."
            )
            return []
        scores = self._model.embed_images(passed) @ query
        return [Shown(None, float(scores.max()), {}, passed[scores.argmax()])]

    def _found(self, query: np.ndarray) -> list[Shown]:
        """Each is new in content, and still there."""
        index, options, found = self._conversation.index, self._conversation.options, list[Shown]()
        assert index is not None
        skipped = set(self._shown)
        while len(found) < options.top and (
            hits := index.search(
                query, options.top - len(found), Selection(options.where), lambda hit: hit.key in skipped
            )
        ):
            for hit in hits:
                try:
                    if hit.key not in skipped and (image := as_image_ref(hit.content)).key not in skipped:
                        found.append(Shown(hit.image, hit.score, hit.columns, image, hit.key))
                except UnreadableImageError as error:
                    self.reply.notes.append(f"{hit.image} is left out: {error.reason}. Run `diptych index` again.")
                skipped.add(hit.key)
        return found


@torch.no_grad()
def reply_to(
    conversations: Sequence[Conversation], turns: Sequence[Turn], listener: Listener | None = None
) -> list[Reply]:
    """The conversations have the same model, index and options."""
    replies: list[Reply] = []
    for start in range(0, len(turns), _REPLIES_AT_ONCE):
        own = slice(start, start + _REPLIES_AT_ONCE)
        answers = [_Answer(*pair, listener) for pair in zip(conversations[own], turns[own], strict=True)]
        replies += map(_Answer.finish, answers, _drafts(conversations[0], answers))
    return replies


def _drafts(first: Conversation, answers: Sequence[_Answer]) -> list[Draft]:
    model, options = first.model, first.options
    draws = [one.random.random(options.max_length + options.max_pictures, np.float32) for one in answers]
    return write_replies(
        model.script,
        model.network.eval(),
        [model.embedded(one.context) for one in answers],
        torch.from_numpy(np.stack(draws)),
        options,
        options.picture != "forbid" and (first.retrieves or first.paints),
        lambda number, draft: answers[number].grow(draft),
        {number for number, one in enumerate(answers) if one.is_to_a_question},
    )
