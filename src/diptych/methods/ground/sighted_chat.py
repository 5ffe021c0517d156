"""A vision-language model's replies: its own words, or the image that a message asks for."""

import math
from collections.abc import Callable, Sequence

from diptych.data.media.images import ImageRef, as_image_ref
from diptych.engine.randomness import generator
from diptych.files import digest
from diptych.indexing.store import Index
from diptych.methods.ground.config import ReplyOptions
from diptych.methods.ground.gallery import Gallery
from diptych.methods.ground.inference import GroundedInference
from diptych.methods.ground.intents import intent_logits
from diptych.methods.ground.requests import ANOTHER_IMAGE, IMAGE, WORDS
from diptych.shared.chat.messages import Listener, Reply, Shown
from diptych.shared.vlm.conversation import Parts, VlmConversation
from diptych.shared.vlm.inference import VlmInference


class SightedConversation(VlmConversation):
    options: ReplyOptions

    def __init__(
        self,
        grounded: GroundedInference,
        vlm: VlmInference,
        in_words: Callable[[Parts], str],
        index: Index | None,
        options: ReplyOptions,
    ) -> None:
        super().__init__(vlm, options)
        self._grounded = grounded
        self._in_words = in_words
        self.gallery = Gallery(grounded, index, options)

    def replies(self, messages: Sequence[Parts], on_part: Listener | None) -> list[Reply]:
        options = self.options
        intents = [WORDS if options.picture == "forbid" else self._intent(message) for message in messages]
        shows = [self.gallery.shows and (intent != WORDS or options.picture == "force") for intent in intents]
        speaks = [
            not showing or options.min_length > 0 or (intent == WORDS and options.max_length != 0)
            for intent, showing in zip(intents, shows, strict=True)
        ]
        spoken = iter(super().replies([message for message, own in zip(messages, speaks, strict=True) if own], on_part))
        replies = [next(spoken) if own else Reply() for own in speaks]
        for message, intent, showing, reply in zip(messages, intents, shows, replies, strict=True):
            if showing:
                for shown in self._images_for(message, intent, reply.notes):
                    reply.parts.append(shown)
                    if on_part is not None:
                        on_part(shown)
            elif intent != WORDS:
                reply.notes.append("To show an image, the model needs an index of them.")
        return replies

    def _intent(self, message: Parts) -> int:
        if not (text := _text_of(message)):
            return WORDS
        logits = intent_logits(self._grounded, [text])[0]
        odds = float(logits[[IMAGE, ANOTHER_IMAGE]].logsumexp(0) - logits[WORDS]) + math.log(self.options.boost)
        if odds <= 0:
            return WORDS
        return IMAGE if logits[IMAGE] >= logits[ANOTHER_IMAGE] else ANOTHER_IMAGE

    def _images_for(self, message: Parts, intent: int, notes: list[str]) -> list[Shown]:
        model = self._grounded
        subject = self._earlier_subject() if intent == ANOTHER_IMAGE and not _images_of(message) else []
        text = self._in_words([*subject, *message])
        states = model.through(lambda states: states, model.text_contexts([text])).to(model.runtime.device)
        keys = [image.key for _, parts in (*self.history, ("user", message)) for image in _images_of(parts)]
        random = generator(self.options.seed, "chat", int(digest(text, str(len(self.history)), *keys), 16))
        shown = list[Shown]()
        for _ in range(self.options.max_pictures):
            known = {*keys, *(as_image_ref(earlier.image).key for earlier in shown)}
            if not (images := self.gallery.images_for(states, known, random, notes)):
                break
            shown += images
        return shown

    def _earlier_subject(self) -> Parts:
        """The latest image or request. Failing those, the latest message."""
        asked = [parts for role, parts in reversed(self.history) if role == "user"]
        subjects = (_images_of(parts) or parts for parts in asked if _images_of(parts) or self._intent(parts) == IMAGE)
        return next(subjects, asked[0] if asked else [])


def _text_of(message: Parts) -> str:
    return " ".join(part for part in message if isinstance(part, str))


def _images_of(message: Parts) -> list[ImageRef]:
    return [part for part in message if not isinstance(part, str)]
