"""The trained network with its frozen models, and all that they compute outside a conversation."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from diptych import console
from diptych.data.media.images import ImageLike, ImageRef, as_image_ref
from diptych.data.media.video import USUAL_FRAMES
from diptych.data.sampling.order import within
from diptych.data.text.tidying import tidy
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.errors import InputError
from diptych.files import digest
from diptych.methods.ground.chat_script import script_for
from diptych.methods.ground.config import PaintingOptions, ReplyOptions
from diptych.methods.ground.decoding import USUAL_NO_REPEAT, CaptionSteps, write_replies
from diptych.methods.ground.language import LanguageModel
from diptych.methods.ground.losses import label_sums
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.painter import Painter
from diptych.methods.ground.sequences import TEXT, Ids, Rows
from diptych.methods.ground.shape import PAINTER
from diptych.methods.ground.turns import Context, Turn, context_of, turn_of
from diptych.metrics.ranks import Embeddings
from diptych.models.decoding import Rules, Stepper
from diptych.models.decoding_options import DecodingOptions
from diptych.models.dual_encoder import hash_weights
from diptych.shared.captioning import CaptioningModel
from diptych.shared.chat.messages import Item, Message, check_question
from diptych.shared.recent import Recent

_TOKENS_AT_ONCE = {"cpu": 1500, "mps": 6000, "cuda": 20_000}
_MOST_CONTEXT = 2048
_LONGEST_ANSWER = 24
_ANSWERS_AT_ONCE = 32
_EMBEDDINGS_KEPT = 1024
_FULL_STOP = re.compile(r"(?<=[.。])(\s.*)?$", re.DOTALL)


class GroundedInference(CaptioningModel):
    """Embeds, captions, scores and paints. A conversation is built on this, and `Grounded` adds the conversations."""

    beams_at_once = 96

    def __init__(
        self, network: GroundNetwork, lm: LanguageModel, encoder: FrozenEncoder, frames: int = USUAL_FRAMES
    ) -> None:
        super().__init__(encoder, frames)
        self.network = network.to(self.runtime.device)
        self.script = script_for(network.config, lm)
        self._looked_at = Recent[Tensor](_EMBEDDINGS_KEPT)
        self.origin = ""  # the name that it was loaded by
        painter_name = network.config.frozen.get(PAINTER)
        self.painter = Painter(painter_name, self.runtime) if painter_name else None

    def ask(self, image: ImageLike, text: str, choices: Sequence[str] = ()) -> list[tuple[str, float]]:
        """The answer with the geometric mean of its tokens' probabilities; or all `choices`, likeliest first."""
        check_question(text, choices, tidy)
        if not choices:
            return self.answers([image], [text])
        turn = self._question(image, text)
        answers = [tidy(choice) for choice in choices]
        endings = self.script.lm.words.ids([" " + answer if answer[0].isalnum() else answer for answer in answers])
        question = self.context([turn], spare=max(map(len, endings)))
        contexts = [replace(question, ids=question.ids + ending) for ending in endings]
        probabilities = self.mean_log_probs(contexts, first=len(question)).softmax(0).tolist()
        return sorted(zip(choices, probabilities, strict=True), key=lambda pair: -pair[1])

    def best_choices(
        self, images: Sequence[ImageLike], questions: Sequence[str], choices: Sequence[Sequence[str]]
    ) -> list[tuple[str, float]]:
        return [ranked[0] for ranked in map(self.ask, images, questions, choices)]

    def log_likelihood(self, message: Message) -> float:
        """The mean over the tokens of its texts."""
        context = self.context([Turn(turn_of(message, self.look).parts)], awaits_reply=False)
        return float(self.mean_log_probs([context])[0])

    @torch.no_grad()
    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings:
        """Unit embeddings of the retrieval head."""
        if isinstance(images, str | os.PathLike | Image):
            raise InputError("embed_images takes a list. For one image, pass [image].")
        return self.network.image_embeddings(self.look(list(images))).cpu().numpy().reshape(-1, self.width)

    def embed_texts(self, texts: Iterable[str]) -> Embeddings:
        listed = [None] if isinstance(texts, str) else list(texts)
        if not all(isinstance(text, str) for text in listed):
            raise InputError("embed_texts takes a list of strings. For one text, pass [text].")
        return self.through(self.queries, self.text_contexts(list(map(str, listed)))).numpy().reshape(-1, self.width)

    @property
    def width(self) -> int:
        if self.network.config.retrieval is None:
            raise InputError("This model was trained without IMG tokens, so it only writes. It has no embeddings.")
        return self.network.config.retrieval.width

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that its embeddings depend on."""
        weights = {name: tensor for name, tensor in self.network.state_dict().items() if name != "decision"}
        return digest(hash_weights(weights), self.encoder.fingerprint, self.script.lm.fingerprint)

    def look(self, images: list[ImageLike]) -> Tensor:
        """[n,E] the encoder's embeddings. A video has the mean of its frames."""
        return F.normalize(torch.from_numpy(self.look_at(images)).mean(1), dim=1)

    def look_again(self, images: list[ImageLike]) -> Tensor:
        """The same for a conversation, whose images come back with each turn that a server gets."""

        def embedding(image: ImageRef) -> Tensor:
            return self._looked_at.get((image.key, self.frames), lambda: self.look([image])[0])

        return torch.stack([embedding(as_image_ref(image)) for image in images]) if images else torch.zeros(0)

    def story_context(self, items: Sequence[Item]) -> Context:
        return self.context([Turn(turn_of(items, self.look).parts)], spare=len(self.script.block))

    def context(self, turns: Sequence[Turn], awaits_reply: bool = True, spare: int = 0) -> Context:
        """With room for `spare` tokens after it."""
        room = min(self.script.lm.positions, _MOST_CONTEXT) - spare
        context = context_of(self.script, turns, room, awaits_reply)
        if context.dropped:
            console.warn(f"A text is too long for the model, so its first {context.dropped:,} tokens are left out.")
        return context

    @property
    def most_tokens(self) -> int:
        """The maximum length of a text that is embedded."""
        script = self.script
        return min(script.lm.positions, _MOST_CONTEXT) - len(script.start + script.closing + script.block)

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, self.script.texts(texts)))

    def text_contexts(self, texts: Sequence[str]) -> list[Context]:
        """As in training, but for a text's length, which only the model's positions limit."""
        return self._contexts(self.script.texts(texts))

    def _contexts(self, ids: Sequence[Ids]) -> list[Context]:
        script = self.script
        no_images = torch.zeros(0, self.network.config.picture_width)
        room = self.most_tokens
        if cut := sum(len(text_ids) > room for text_ids in ids):
            console.warn(f"Cut {console.counted(cut, 'text')} to the model's {room:,} tokens.")
        return [Context(script.start + text_ids[:room] + script.closing, no_images, [], 0) for text_ids in ids]

    def embedded(self, context: Context) -> Tensor:
        return self.script.embedded(context.ids, self.network.inputs(context.embeddings))

    @torch.no_grad()
    def through(
        self, head: Callable[[Tensor], Tensor], contexts: Sequence[Context], offsets: range | None = None
    ) -> Tensor:
        """A `head` of the states [B,K,D] at an IMG block after each context, on the CPU."""
        offsets = offsets or range(self.network.config.tokens_read)
        block = self.script.block[: offsets.stop]
        outputs = [torch.zeros(0)]
        with console.progress("Reading", len(contexts), "texts") as meter:
            for batch in within(contexts, _TOKENS_AT_ONCE[self.runtime.device.type]):
                hidden, ends = self._read(
                    [Context(context.ids + block, context.embeddings, [], 0) for context in batch]
                )
                rows = Rows(lengths=np.diff(ends, prepend=0).tolist(), blocks=(ends - len(block)).tolist())
                outputs.append(head(self.script.states(rows, hidden, offsets)).cpu())
                meter.advance(len(batch))
        return torch.cat(outputs)

    def first_states(self, texts: Sequence[str], as_in_training: bool = False) -> Tensor:
        """[n,D] at IMG0."""
        contexts = self._contexts(self.script.training_texts(texts)) if as_in_training else self.text_contexts(texts)
        return self.through(lambda states: states[:, 0], contexts, range(1))

    @torch.no_grad()
    def queries(self, states: Tensor) -> Tensor:
        self.width  # noqa: B018 - refuses a plain captioner
        with self.runtime.autocast():
            return self.network.eval().queries(states).cpu()

    @torch.no_grad()
    def conditions(self, states: Tensor) -> Tensor:
        with self.runtime.autocast():
            return self.network.eval().conditions(states)

    def paint(self, states: Tensor, seeds: Sequence[int], options: PaintingOptions) -> list[Image | None]:
        assert self.painter is not None
        conditions = self.conditions(states.to(self.runtime.device))
        return self.painter.paint(conditions, self.network.empty_target, seeds, options)

    @torch.no_grad()
    def mean_log_probs(self, contexts: Sequence[Context], first: int = 0) -> Tensor:
        """[n] the mean log-probability of each context's text tokens from the place `first` on."""
        rows = Rows()
        start = self.script.start
        for number, context in enumerate(contexts):
            words = [(at, token, number) for at, token in enumerate(context.ids) if token >= 0][len(start) :]
            labels = [label for label in words if label[0] >= max(first, 1)]
            if not labels:
                raise InputError("There is no text to score.")
            rows.add(context.ids, labels)
        sums = label_sums(self.script.lm, self.network.table("outputs"), rows, self._read(contexts)[0], len(contexts))
        return (-sums[:, TEXT, 0] / sums[:, TEXT, 2]).cpu()

    @torch.no_grad()
    def answers(self, images: Sequence[ImageLike], questions: Sequence[str]) -> list[tuple[str, float]]:
        options = ReplyOptions(min_length=1, max_length=_LONGEST_ANSWER, no_repeat=USUAL_NO_REPEAT)
        answers = []
        with console.progress("Answering", len(images), "questions") as meter:
            for start in range(0, len(images), _ANSWERS_AT_ONCE):
                batch = slice(start, start + _ANSWERS_AT_ONCE)
                self.look(list(images[batch]))  # in one batch
                turns = map(self._question, images[batch], questions[batch])
                contexts = [self.embedded(self.context([turn], spare=_LONGEST_ANSWER)) for turn in turns]
                for draft in write_replies(self.script, self.network, contexts, torch.zeros(0), options, False):
                    text = _FULL_STOP.sub("", tidy(self.script.lm.words.text(draft.texts[0])), 1)
                    answers.append((text, math.exp(np.mean(draft.log_probs or [-np.inf]))))
                meter.advance(len(contexts))
        return answers

    def rules(self, options: DecodingOptions) -> Rules:
        options.check_decoding()
        options.require("it belongs to a model of `train caption`", False, "lang", "frames_as", "consensus")
        config = self.network.config
        lm = self.script.lm
        prompt = self.script.texts([options.prompt], follow_prompt=True)[0] if tidy(options.prompt) else []
        fewest = max(options.min_length, len(prompt))
        room = min(lm.positions, _MOST_CONTEXT) - len(self.script.opening(0))
        most = options.max_length or min(room, max(config.longest_text, 2 * fewest))
        if max(most, fewest) > room:
            raise InputError(f"This model writes at most {room:,} tokens. Ask for a shorter text.")
        if len(prompt) > most:
            raise InputError(f"--prompt has {len(prompt)} tokens, which is above --max-length.")
        return Rules(lm.size, options.min_length, most, options.no_repeat, tuple(prompt))

    @contextmanager
    def stepping(self, embeddings: Embeddings, rules: Rules, beams: int, options: DecodingOptions) -> Iterator[Stepper]:
        yield CaptionSteps(
            self.script, self.network, F.normalize(torch.from_numpy(embeddings).mean(1), dim=1), rules.prompt
        )

    def text_of(self, ids: Sequence[int]) -> str:
        text = tidy(self.script.lm.words.text(ids))
        return text if self.network.config.caption_end else _FULL_STOP.sub("", text, 1)

    def _question(self, image: ImageLike, text: str) -> Turn:
        check_question(text, (), tidy)
        return Turn(turn_of([as_image_ref(image), text], self.look).parts, "question")

    def _read(self, contexts: Sequence[Context]) -> tuple[Tensor, np.ndarray]:
        """[N,D], and where each context ends."""
        lengths = np.array([len(context.ids) for context in contexts])
        return self.script.lm.read(torch.cat(list(map(self.embedded, contexts))), lengths), lengths.cumsum()
