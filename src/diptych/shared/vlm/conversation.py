"""Replies of a vision-language model, in a conversation."""

from collections.abc import Sequence

from diptych import console
from diptych.data.media.images import ImageRef, as_image_ref
from diptych.errors import InputError
from diptych.models.decoding import Rules
from diptych.shared.chat.config import TextReplyOptions
from diptych.shared.chat.messages import History, Listener, Message, Reply, parts_of
from diptych.shared.vlm.inference import VlmInference, draws_for
from diptych.shared.vlm.runner import Search
from diptych.shared.vlm.template import Ids, Prompt, Still, Turn

Parts = Sequence[str | ImageRef]
_USUAL_CONTEXT = 8192
_SHOWN = "Here is an image."


class VlmConversation:
    """`say` and `reset` are public."""

    def __init__(self, model: VlmInference, options: TextReplyOptions) -> None:
        self.model = model
        self.options = options.with_defaults(max_length=max(model.longest_reply, options.min_length))
        self.options.check_reply()
        self.history: list[tuple[str, Parts]] = []

    def say(self, message: Message, on_part: Listener | None = None) -> Reply:
        """`on_part` gets each piece of the reply as soon as it is there."""
        parts = parts_of(message)
        (reply,) = self.replies([parts], on_part)
        said = [part if isinstance(part, str) else as_image_ref(part.image) for part in reply.parts]
        self.history += [("user", parts), ("model", said)]
        return reply

    def say_each(self, messages: Sequence[Message]) -> list[Reply]:
        """Each as the next message, of which the conversation keeps none."""
        return self.replies(list(map(parts_of, messages)), None)

    def reset(self) -> None:
        self.history = []

    def recall(self, history: History) -> None:
        """In place of its own."""
        self.history = list(history)

    def replies(self, messages: Sequence[Parts], on_part: Listener | None) -> list[Reply]:
        model = self.model
        options = self.options
        replies = [Reply() for _ in messages]
        prompts = [self._prompt_for(message, reply.notes) for message, reply in zip(messages, replies, strict=True)]
        rules = Rules(model.template.end, options.min_length, options.max_length or 0, options.no_repeat or 0)
        draws = draws_for(prompts, options.seed, rules) if options.sample else None
        streams = [_Stream(model, on_part) for _ in prompts]
        search = Search(rules, draws=draws, temperature=options.temperature, top_p=options.top_p)
        with console.silenced():  # A progress line would break into the stream.
            written = model.write(prompts, search, "replies", lambda number, token: streams[number].add(token))
        for reply, stream, best in zip(replies, streams, written, strict=True):
            if text := model.text_of(best.tokens):
                stream.show(text)
                reply.parts.append(text)
            if 0 < rules.max_length <= len(best.tokens):
                reply.notes.append(f"The reply reached its limit of {rules.max_length:,} tokens (--max-length).")
        return replies

    def _prompt_for(self, message: Parts, notes: list[str]) -> Prompt:
        """The oldest exchanges go until the rest fits."""
        model = self.model
        options = self.options
        system = [Turn("system", [options.system])] if options.system else []
        room = min(options.max_context or _USUAL_CONTEXT, model.backbone.positions) - (options.max_length or 0)
        turns = self._turns([*self.history, ("user", message)])
        fitting = None
        dropped = len(turns)
        # From the newest back, so that no image is encoded that is left out.
        for start in reversed([place for place, turn in enumerate(turns) if turn.role == "user" or place == 0]):
            prompt = model.template.prompt([*system, *turns[start:]])
            if model.runner.length(prompt) > room:
                break
            fitting = prompt
            dropped = start
        if fitting is None:
            raise InputError(
                "There is no room for the message beside the reply. Shorten it, raise --max-context, or lower "
                "--max-length, --frames or --tiles."
            )
        if dropped:
            notes.append(f"The conversation is too long, so its first {console.counted(dropped, 'turn')} went unread.")
        return fitting

    def _turns(self, history: Sequence[tuple[str, Parts]]) -> list[Turn]:
        """Templates take images from the user alone, so one that the model has shown opens the user's next turn."""
        turns = []
        shown: list[Still] = []
        for role, parts in history:
            if role == "user":
                turns.append(Turn("user", [*shown, *self.model.user_turn(parts).parts]))
                shown = []
            else:
                shown += [still for part in parts if not isinstance(part, str) for still in self.model.stills(part)]
                text = " ".join(part for part in parts if isinstance(part, str))
                turns.append(Turn("assistant", [text or (_SHOWN if shown else "")]))
        return turns


class _Stream:
    def __init__(self, model: VlmInference, on_part: Listener | None) -> None:
        self._model = model
        self._on_part = on_part
        self._ids: Ids = []
        self._shown = ""

    def add(self, token: int) -> None:
        self._ids.append(token)
        if self._on_part is not None:
            self.show(self._model.text_of(self._ids).rstrip("\ufffd"))  # A character may take several tokens.

    def show(self, text: str) -> None:
        if self._on_part is not None and text.startswith(self._shown) and text != self._shown:
            self._on_part(text[len(self._shown) :])
            self._shown = text
