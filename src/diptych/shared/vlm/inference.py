"""All that a vision-language model computes outside a conversation."""

import copy
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from diptych import console
from diptych.data.media.images import ImageLike, as_image_ref
from diptych.data.media.video import USUAL_FRAMES
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.randomness import generator
from diptych.errors import InputError
from diptych.files import digest
from diptych.models.decoding import Hypothesis, Rules
from diptych.models.decoding_options import DecodingOptions
from diptych.shared.chat.messages import Message, check_question, parts_of
from diptych.shared.vlm.backbone import Backbone
from diptych.shared.vlm.config import VlmConfig
from diptych.shared.vlm.packed_runner import PackedRunner
from diptych.shared.vlm.probing import runner_for
from diptych.shared.vlm.runner import OnToken, Runner, Search
from diptych.shared.vlm.template import Prompt, Still, Turn, stills_of

DESCRIBE = "What is happening in this image? Answer in one sentence."
BE_BRIEF = "Give a very brief answer."
USUAL_LENGTH = 256
_USUAL_BEAMS = 3
_STILLS_AT_ONCE = {"cpu": 16, "mps": 32, "cuda": 64}  # of one tile
_SEQUENCES_FOR_A_STILL = 8
_USUAL_TILES = 12  # of a processor that is left to itself
_LABELS_AT_ONCE = 2048


class VlmInference:
    def __init__(self, backbone: Backbone, config: VlmConfig, runner: Runner, frames: int = USUAL_FRAMES) -> None:
        self.backbone = backbone
        self.config = config
        self.runner = runner
        self.runtime = backbone.runtime
        self.template = backbone.template
        self.frames = frames
        self.instruction: str | None = None  # in place of the model's own
        self.origin = ""  # the name that it was loaded by

    def asked_with(self, tiles: int | None, instruction: str | None) -> Self:
        """A copy on the same weights. None keeps its own."""
        model = copy.copy(self)
        model.instruction = self.instruction if instruction is None else instruction
        if tiles is not None:
            self.backbone.check_tiles(tiles)
        if tiles not in (None, self.config.tiles):
            model.config = self.config.model_copy(update={"tiles": tiles})
            model.runner = runner_for(self.backbone, tiles, FeatureCache())
        return model

    @property
    def is_tuned(self) -> bool:
        return self.config.longest_reply > 0

    def keep_off_disk(self) -> None:
        if isinstance(self.runner, PackedRunner):
            self.runner.images.fills_cache = False

    def caption(self, images: Iterable[ImageLike], instruction: str | None = None, **options: Any) -> list[str]:
        """One for each image or video. `options` are the fields of `DecodingOptions`, such as `beams`."""
        if isinstance(images, str | os.PathLike | Image):
            raise InputError("caption takes a list. For one image, pass [image].")
        return self.captions_of(list(images), DecodingOptions.parse(options), instruction)

    def captions_of(
        self, images: Sequence[ImageLike], options: DecodingOptions, instruction: str | None = None
    ) -> list[str]:
        turns = [[Turn("user", [*self.stills(image), self.caption_request(instruction)])] for image in images]
        return self.described(turns, options)

    def described(self, conversations: Sequence[Sequence[Turn]], options: DecodingOptions) -> list[str]:
        rules = self.rules(options)
        # An untuned model's descriptions tend to loop. Any other text, such as one that is read out, may well repeat.
        is_free = not self.is_tuned and all(turns[-1].parts[-1] == DESCRIBE for turns in conversations)
        if not is_free and "no_repeat" not in options.model_fields_set:
            rules = replace(rules, no_repeat=0)
        prompts = [self.template.prompt(turns, rules.prompt) for turns in conversations]
        search = Search(rules, options.beams or _USUAL_BEAMS, options.length_penalty)
        if options.sample:
            draws = draws_for(prompts, options.seed, rules)
            search = Search(rules, draws=draws, temperature=options.temperature, top_p=options.top_p)
        written = self.write(prompts, search, "captions")
        _warn_of_cut(written, rules, "caption")
        return [self.text_of(best.tokens) for best in written]

    def rules(self, options: DecodingOptions) -> Rules:
        options.check_decoding()
        options.require("it belongs to a model of `train caption`", False, "lang", "frames_as", "consensus")
        options.require("a vision-language model has no encoder to rerank with", False, "rerank_beams")
        opening = self.template.reply_ids(options.prompt.strip()) if options.prompt.strip() else []
        most = options.max_length or max(self.longest_reply, 2 * options.min_length, 2 * len(opening))
        if len(opening) > most:
            raise InputError(f"--prompt has {len(opening)} tokens, which is above --max-length.")
        return Rules(self.template.end, options.min_length, most, options.no_repeat, tuple(opening))

    @property
    def longest_reply(self) -> int:
        return max(USUAL_LENGTH, self.config.longest_reply)

    def ask(
        self, image: ImageLike, text: str, choices: Sequence[str] = (), instruction: str | None = None
    ) -> list[tuple[str, float]]:
        """The answer with its probability; or all `choices` with theirs, likeliest first."""
        check_question(text, choices)
        if not choices:
            return self.answers([image], [text], instruction)
        (probabilities,) = self.choose([self.question_turns(self.stills(image), text, choices, instruction)], [choices])
        return sorted(zip(choices, probabilities, strict=True), key=lambda pair: -pair[1])

    def answers(
        self, images: Sequence[ImageLike], questions: Sequence[str], instruction: str | None = None
    ) -> list[tuple[str, float]]:
        """For each question about its image. An image is read once for all of its questions."""
        if isinstance(questions, str) or not isinstance(images, Sequence) or len(images) != len(questions):
            raise InputError("answers takes a list of images, and a list of as many questions.")
        stills = {key: self.stills(image) for key, image in {_identity(image): image for image in images}.items()}
        conversations = []
        for image, text in zip(images, questions, strict=True):
            check_question(text, ())
            conversations.append(self.question_turns(stills[_identity(image)], text, (), instruction))
        return self.answered(conversations)

    def best_choices(
        self, images: Sequence[ImageLike], questions: Sequence[str], choices: Sequence[Sequence[str]]
    ) -> list[tuple[str, float]]:
        """For each question about its image, with its probability."""
        for text, own in zip(questions, choices, strict=True):
            check_question(text, own)
        chances = self.choose(list(map(self.question_turns, map(self.stills, images), questions, choices)), choices)
        return [
            max(zip(*pair, strict=True), key=lambda choice: choice[1]) for pair in zip(choices, chances, strict=True)
        ]

    def answered(self, conversations: Sequence[Sequence[Turn]], most: int | None = None) -> list[tuple[str, float]]:
        search = Search(Rules(self.template.end, 0, most or self.longest_reply))
        written = self.write(list(map(self.template.prompt, conversations)), search, "answers")
        _warn_of_cut(written, search.rules, "answer")
        return [(self.text_of(best.tokens), math.exp(best.score)) for best in written]

    def choose(self, conversations: Sequence[Sequence[Turn]], choices: Sequence[Sequence[str]]) -> list[list[float]]:
        """The probability of each of a conversation's choices as the whole reply, among those."""
        prompts = []
        sizes = []
        for turns, own in zip(conversations, choices, strict=True):
            asked = self.template.prompt(turns)
            for choice in own:
                spellings = [spelling for spelling in _spellings(choice) if spelling == choice or spelling not in own]
                prompts += [self.with_reply(asked, spelling) for spelling in spellings]
                sizes.append(len(spellings))
        totals = torch.stack([part.logsumexp(0) for part in self.log_probs(prompts).split(sizes)])
        return [part.softmax(0).tolist() for part in totals.split(list(map(len, choices)))]

    def log_likelihood(self, message: Message) -> float:
        """The mean over the tokens of its last text, as a reply to what comes before that."""
        *request, reply = parts_of(message)
        if not isinstance(reply, str):
            raise InputError("There is no text to score. End the message with it.")
        prompt = self.template.prompt([self.user_turn(request or [""])], self.template.reply_ids(reply))
        return float(self.log_probs([prompt])[0]) / len(prompt.reply)

    def stills(self, image: ImageLike) -> list[Still]:
        return stills_of(as_image_ref(image), self.frames)

    def user_turn(self, parts: Sequence[Any]) -> Turn:
        """Of texts and images. Images alone are to be described."""
        listed: list[str | Still] = []
        for part in parts:
            if not isinstance(part, str):
                listed += self.stills(part)
            elif listed and isinstance(listed[-1], str):  # A template would join them without a space.
                listed[-1] += f" {part}"
            else:
                listed.append(part)
        has_text = any(isinstance(part, str) for part in listed)
        return Turn("user", listed if has_text else [*listed, self.caption_request()])

    def caption_request(self, instruction: str | None = None) -> str:
        requests = instruction, self.instruction, self.config.prompts.caption, DESCRIBE
        return next(request for request in requests if request is not None)

    def question_turns(
        self, stills: Sequence[Still], text: str, choices: Sequence[str] = (), instruction: str | None = None
    ) -> list[Turn]:
        own = self.config.prompts.question
        instruction = next((given for given in (instruction, self.instruction, own) if given is not None), None)
        if choices:
            text = "\n".join([text.strip(), "Choices:", *choices])
            instruction = BE_BRIEF if instruction is None else instruction
        # Pretrained models have seen their instructions after the question.
        lines = [text.strip(), instruction] if own is None else [instruction, text.strip()]
        return [Turn("user", [*stills, "\n".join(filter(None, lines))])]

    def with_reply(self, prompt: Prompt, reply: str) -> Prompt:
        return replace(prompt, reply=(*self.template.reply_ids(reply), self.template.end))

    def text_of(self, ids: Sequence[int]) -> str:
        return self.template.text(ids).strip()

    @torch.no_grad()
    def write(
        self, prompts: Sequence[Prompt], search: Search, unit: str, on_token: OnToken | None = None
    ) -> list[Hypothesis]:
        written: dict[int, Hypothesis] = {}
        with console.progress("Writing", len(prompts), unit) as meter:
            for numbers in self._batches(prompts, search.beams, search.rules.max_length):

                def tell(place: int, token: int, numbers: list[int] = numbers) -> None:
                    if on_token is not None:
                        on_token(numbers[place], token)

                own = search if search.draws is None else replace(search, draws=search.draws[numbers])
                batch = [prompts[number] for number in numbers]
                written |= zip(numbers, self.runner.write(batch, own, tell if on_token else None), strict=True)
                meter.advance(len(numbers))
        return [written[number] for number in range(len(prompts))]

    @torch.no_grad()
    def log_probs(self, prompts: Sequence[Prompt]) -> Tensor:
        """[n] of each one's whole reply."""
        totals = torch.zeros(len(prompts))
        for numbers in self._batches(prompts, 1, 0):
            batch = [prompts[number] for number in numbers]
            logits = self.runner.reply_logits(batch)
            targets = torch.tensor([token for prompt in batch for token in prompt.reply], device=logits.device)
            losses = F.cross_entropy(logits, targets, reduction="none").cpu()
            totals[numbers] = -torch.stack([part.sum() for part in losses.split([len(own.reply) for own in batch])])
        return totals

    def _batches(self, prompts: Sequence[Prompt], beams: int, spare: int) -> Iterator[list[int]]:
        """Prompts about one image stay together. Refuses one that leaves no room for `spare` more tokens."""
        self.backbone.model.eval()
        at_once = _STILLS_AT_ONCE[self.runtime.device.type]
        most_stills = max(1, at_once // (self.config.tiles or _USUAL_TILES))
        groups: dict[tuple[str, ...], list[int]] = {}
        for number, prompt in enumerate(prompts):
            groups.setdefault(tuple(still.key for still in prompt.stills), []).append(number)
        batch: list[int] = []
        stills: set[str] = set()
        labels = 0
        for keys, numbers in groups.items():
            longest = max((prompts[number] for number in numbers), key=lambda own: len(own.text) + 4 * len(own.reply))
            if (length := self.runner.length(longest) + spare) > self.backbone.positions:
                raise InputError(
                    f"A prompt and its reply take up to {length:,} tokens, and the model has "
                    f"{self.backbone.positions:,} positions. Give a shorter text, or fewer --frames or --tiles."
                )
            for number in numbers:
                labels += len(prompts[number].reply)
                is_full = len(batch) * beams >= at_once * _SEQUENCES_FOR_A_STILL or labels > _LABELS_AT_ONCE
                if batch and (is_full or len(stills.union(keys)) > max(most_stills, len(keys))):
                    yield batch
                    batch = []
                    stills = set()
                    labels = len(prompts[number].reply)
                batch.append(number)
                stills.update(keys)
        if batch:
            yield batch


def draws_for(prompts: Sequence[Prompt], seed: int, rules: Rules) -> Tensor:
    """They depend on a prompt's content, and not on its batch."""
    keys = (int(digest(prompt.text, *(still.key for still in prompt.stills)), 16) for prompt in prompts)
    rows = [generator(seed, "sampling", key).random(rules.max_length + 1, np.float32) for key in keys]
    return torch.from_numpy(np.array(rows, np.float32))


def _warn_of_cut(written: Sequence[Hypothesis], rules: Rules, noun: str) -> None:
    if cut := sum(len(best.tokens) >= rules.max_length for best in written):
        console.warn(f"{console.counted(cut, noun)} reached the limit of {rules.max_length:,} tokens.")


def _spellings(choice: str) -> list[str]:
    """A model that was not tuned writes "Red." for red."""
    capitalised = choice[:1].upper() + choice[1:]
    return list(dict.fromkeys([choice, capitalised, choice.rstrip(".") + ".", capitalised.rstrip(".") + "."]))


def _identity(image: ImageLike) -> object:
    return id(image) if isinstance(image, Image) else image


def object_in(text: str, fields: Sequence[str]) -> dict[str, Any] | None:
    """None unless the text is a JSON object with all these fields."""
    with suppress(ValueError, RecursionError):
        found = json.loads(text)
        if isinstance(found, dict) and found.keys() >= set(fields):
            return found
    return None
