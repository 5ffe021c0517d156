"""`diptych train caption`: MultiCapCLIP (Yang et al., 2023)."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych import console
from diptych.data.media.images import is_video
from diptych.data.media.video import USUAL_FRAMES
from diptych.distributed import current_world
from diptych.engine.checkpoints import LoopState
from diptych.engine.randomness import seeded
from diptych.engine.stages import START, is_whole
from diptych.files import digest_all
from diptych.methods.caption.base_models import BaseModels, Draft
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.caption.costs import ENCODING_FRACTION, EncoderCosts
from diptych.methods.caption.data import CaptionSplits, encoded_part, plain_images, read_caption_splits
from diptych.methods.caption.defaults import choose_defaults, default_epochs
from diptych.methods.caption.evaluation import CaptionEvaluator
from diptych.methods.caption.folder import read_captioner, save_captioner
from diptych.methods.caption.given_embeddings import given_embeddings
from diptych.methods.caption.loader import CaptionLoader
from diptych.methods.caption.model import Captioner, CaptionParts
from diptych.methods.caption.summary import (
    COPYING,
    caption_card,
    data_plan,
    describe_fallback,
    evaluation_notes,
    reading_warnings,
    training_plan,
)
from diptych.methods.caption.targets import Targets
from diptych.methods.caption.task import CaptionTask
from diptych.models.dual_encoder import count_parameters
from diptych.models.hub import is_local, pinned
from diptych.shared.frozen_embeddings import embeddings_of
from diptych.training.card import ModelCard
from diptych.training.method import Method, Outcome, Precompute
from diptych.training.run import Run
from diptych.training.splits import LANGUAGES
from diptych.training.workload import Workload

# On a CPU, for a run without a length. They keep it near half an hour on a recent laptop.
_MOST_SENTENCES = 20_000
_MOST_IMAGES = 6000
_MOST_ROWS = 300_000


class CaptionMethod(Method[CaptionOptions]):
    splits: CaptionSplits
    task: CaptionTask
    evaluator: CaptionEvaluator
    _parts: CaptionParts

    def __init__(self, requested: CaptionOptions, run: Run) -> None:
        earlier = None
        encoder = str(requested.encoder)
        if requested.from_ is not None:
            earlier, encoder = CaptionLoader(run.models).with_encoder_name(requested.from_, requested.encoder)
        super().__init__(requested, run)
        self.splits = read_caption_splits(requested, earlier)
        self._plain = plain_images(requested)
        with_images = [part for part in (self.splits.train, *self.splits.scored) if part.has_images]
        images = [*(image for part in with_images for image in part.inputs.values()), *self._plain.images]
        requested.require("no set has a video", any(map(is_video, images)), "frames")
        self._base = BaseModels.load(requested, run.frozen_encoder(encoder), pinned(encoder), earlier)
        if requested.text_embeddings is not None:
            requested.require("the run trains on images", not self.splits.train.has_images, "text_embeddings")
            self._take_embeddings(requested.text_embeddings)
        self._draft: Draft | None = None  # in the processes that build the initial model

    def fingerprints(self) -> dict[str, str]:
        of_the_data = {"--pictures": self._plain.fingerprint, LANGUAGES: json.dumps(self.splits.train.languages)}
        given = self._base.encoder.texts.given
        of_the_data["--text-embeddings"] = digest_all(values.tobytes() for values in given.values())
        return self._base.fingerprints() | of_the_data

    def resolve_defaults(self) -> CaptionOptions:
        train = self.splits.train
        options = choose_defaults(self.requested, self._base, train, self.run.runtime)
        options = options.with_defaults(source_lang="en" if options.source_share else None)
        if options.max_encoded is not None:
            return options
        if (seconds := self.run.seconds_left) is not None:
            return options.replace(max_encoded=self._encoder_costs(options).most_within(seconds))
        most = _MOST_SENTENCES + len(self._base.encoder.texts.given)
        if train.has_images:
            has_videos = any(map(is_video, train.inputs.values()))
            most = _MOST_IMAGES // (options.frames or USUAL_FRAMES) if has_videos else _MOST_IMAGES
        return options.replace(max_encoded=most) if self.run.limits_data and most < len(train.inputs) else options

    def precompute(self, options: CaptionOptions) -> Precompute:
        self.splits = encoded_part(self.splits, options.max_encoded)
        world = current_world()

        def draft() -> None:
            if world.is_main or options.dry_run or options.minutes:
                self._draft = Draft(self._base, options, self.splits.train)

        if options.dry_run or world.on_main_process(lambda: not is_whole(self.run.folder.stages / START)):
            world.on_all_ranks(draft)
        warnings = reading_warnings(self._base, self.splits, self._draft.new_concepts if self._draft else [])
        for warning in [*warnings, *(self._draft.warnings if self._draft else [])]:
            self.note(warning)
        costs = self._encoder_costs(options)
        return Precompute(data_plan(options, self.splits), costs.seconds, costs.cache_bytes, ENCODING_FRACTION)

    def build(self, options: CaptionOptions) -> tuple[CaptionTask, CaptionEvaluator]:
        base = self._base
        splits = self.splits
        frames = options.frames or USUAL_FRAMES
        embeddings = self._embedded(list(splits.train.inputs.values()), options)
        self._parts = self._initial_model(options, embeddings)
        if base.earlier and base.earlier.copier and not self._validates_on_pairs:
            self._parts = replace(self._parts, copier=base.earlier.copier)
            self.note("The starting model copies its captions. So will this one, unless it is validated on pairs.")
        decoder = self._parts.decoder
        targets = Targets(splits.train, decoder.config.languages, self._parts.tokenizer, decoder.config.max_tokens)
        task = CaptionTask(decoder, splits.sources, targets, embeddings, options, self.run.runtime)
        earlier = Captioner(base.earlier, base.encoder, frames) if base.earlier else None
        evaluator = CaptionEvaluator(splits, Captioner(self._parts, base.encoder, frames), embeddings, targets, earlier)
        if not options.dry_run:
            evaluator.embed()
        if targets.cut:
            cut = console.counted(targets.cut, "training text")
            self.note(f"{cut} had to be cut to {decoder.config.max_tokens} tokens.")
        splits.notes.extend(evaluation_notes(splits))
        return task, evaluator

    def workload(self) -> Workload:
        return Workload(self.task, self.evaluator, [self._base.encoder_name])

    def default_steps(self) -> int:
        epochs = default_epochs(self.task.options, self.splits.train, self.task.order.steps_per_epoch)
        return self.steps_for(epochs, _MOST_ROWS)

    def describe(self) -> dict[str, str]:
        return training_plan(self.task)

    def finalize(self, state: LoopState, notes: list[str]) -> Outcome:
        evaluator = self.evaluator
        outcome = super().finalize(state, notes)
        if (lost := evaluator.lost_on(outcome.changes)) is not None:
            model = evaluator.fall_back()
            self._parts = CaptionParts(model.decoder, model.tokenizer, model.copier)
            outcome.changes = evaluator.score_result()
            outcome.fallback = describe_fallback(*lost, self._base.earlier is None)
            if self._base.earlier is not None:
                state.best_step = 0
        decoder = self._parts.decoder
        name = self._base.encoder_name
        outcome.entries = {
            "parameters": count_parameters(decoder),
            "languages": list(decoder.config.languages),
            "chosen_on_pairs": self._validates_on_pairs,
            "copies": self._parts.copier is not None,
        }
        if self._parts.copier is not None:
            outcome.facts = {"Writer": COPYING}
            outcome.notes.append(f"The model {COPYING}.")
        decoder.config = decoder.config.model_copy(update={"encoder": None if is_local(name) else name})
        return outcome

    @property
    def _validates_on_pairs(self) -> bool:
        return any(part.has_images for part in self.splits.val[:1])

    def card(self) -> ModelCard:
        return caption_card(self._parts.decoder.config)

    def save(self, folder: Path, card: str) -> None:
        is_copied = self._parts.decoder.config.encoder is None
        save_captioner(folder, self._parts, card, self._base.encoder.encoder if is_copied else None)

    def _take_embeddings(self, path: Path) -> None:
        parts = [part for part in (self.splits.train, *self.splits.scored) if not part.has_images]
        sentences = list(dict.fromkeys(sentence for part in parts for sentence in part.inputs))
        texts = self._base.encoder.texts
        texts.given = given_embeddings(path, sentences, self._base.encoder)
        if lacking := len(sentences) - len(texts.given):
            console.warn(f"{path} lacks {lacking:,} of the {len(sentences):,} sentences, so the encoder reads those.")

    def _encoder_costs(self, options: CaptionOptions) -> EncoderCosts:
        concepts = len(self._base.listed_concepts or ()) or options.concept_count or 0
        frames = options.frames or USUAL_FRAMES
        searches = (options.neighbours or 1) > 1
        return EncoderCosts(self._base.encoder, self.splits, self._plain.images, concepts, frames, searches)

    def _initial_model(self, options: CaptionOptions, embeddings: Tensor) -> CaptionParts:
        earlier = self._base.earlier
        encoder = self._base.encoder
        images = self._embedded(self._plain.images, options) if self._plain.images else None
        # A model that has learned from pairs has learned them around its own mean.
        has_mean = earlier is not None and earlier.decoder.config.space.gap == "mean"
        if self.splits.train.has_images and options.gap == "mean" and not has_mean:
            images = embeddings
        mean = None if images is None else F.normalize(images.mean(1), dim=1).mean(0)

        def embed_alone(texts: list[str]) -> Tensor:
            """Only one process builds the model."""
            return self._unless_dry(texts, options, lambda: torch.from_numpy(encoder.texts.by_frame(texts, 1)))[:, 0]

        def build() -> CaptionParts:
            assert self._draft is not None
            return self._draft.build(embeddings, mean, embed_alone)

        return self.run.initial_model(options, build, save_captioner, read_captioner)

    def _embedded(self, items: Sequence[Any], options: CaptionOptions) -> Tensor:
        frames = options.frames or USUAL_FRAMES
        return self._unless_dry(items, options, lambda: embeddings_of(items, self._base.encoder, frames))

    def _unless_dry(self, items: Sequence[Any], options: CaptionOptions, embed: Callable[[], Tensor]) -> Tensor:
        """[n,T,E]. A dry run makes do with random embeddings."""
        if not options.dry_run:
            return embed()
        with seeded(torch.device("cpu"), options.seed, "dry run"):
            return F.normalize(torch.randn(len(items), 1, self._base.encoder.width), dim=2)
