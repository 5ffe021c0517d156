"""Contrastive training as a task of the loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from diptych.data.dataset import Dataset
from diptych.data.order import RowOrder
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen import CachingRunner
from diptych.engine.passes import Passes
from diptych.engine.randomness import generator
from diptych.engine.task import Losses, ParameterRule, Phase, Task, trainable_parameters
from diptych.losses.contrastive import Matches, sigmoid_loss, softmax_loss
from diptych.methods.clip.config import ClipOptions
from diptych.methods.clip.feeds import Chunk, Feed, PictureFeed, TextFeed
from diptych.methods.clip.pairs import Pairs
from diptych.methods.clip.tuning import prepare_for_training
from diptych.metrics.ranks import Indices
from diptych.models.encoder import Encoder

MASKED, UNMASKED = "masked", "unmasked"
_LARGEST_LOG_SCALE = math.log(100)
_PRELOADED_BYTES = 1 << 29  # of pixels in a batch; chunks beyond this are loaded when they are computed


@dataclass(frozen=True)
class ClipBatch:
    pictures: list[Chunk]
    texts: list[Chunk]
    matches: Matches


class ClipTask(Task[ClipBatch]):
    def __init__(self, encoder: Encoder, data: Dataset, templates: Sequence[str], options: ClipOptions) -> None:
        """Prepares `encoder` in place. From here on it, too, takes its locked stages from the cache."""
        assert options.batch_size is not None
        self.encoder, self.options = encoder, options
        self.module = self.model = encoder.model
        self.pairs = Pairs(data, templates, encoder.tokenize)
        self.order = RowOrder(self.pairs.rows, options.batch_size * options.accumulate, options.seed)
        self.start_label_scale = self.model.label_scale
        self.locked = prepare_for_training(self.model, options)
        cache = FeatureCache() if options.feature_cache else None
        if self.locked["image"]:
            encoder.image_runner = CachingRunner(self.model.image, encoder.runtime, self.locked["image"], cache)
        if self.locked["text"]:
            encoder.text_runner = CachingRunner(self.model.text, encoder.runtime, self.locked["text"], cache)
        self.feeds: tuple[Feed, Feed] = (
            PictureFeed(encoder, self.pairs.pictures, options),
            TextFeed(encoder, self.pairs.texts, options),
        )
        # SigLIP's scale is above CLIP's limit to begin with.
        self._largest_log_scale = max(_LARGEST_LOG_SCALE, self.model.log_scale.item())

    def phases(self, steps: int, warmup_steps: int) -> list[Phase]:
        if not self.options.masks:
            return super().phases(steps, warmup_steps)
        closing = min(math.ceil(steps * self.options.unmasked_share - 1e-9), steps - 1)
        phases = [Phase(MASKED, 0, steps - closing, warmup_steps)]
        if closing:
            phases.append(Phase(UNMASKED, steps - closing, steps, closing // 5, self.options.unmasked_lr_factor))
        return phases

    def begin_phase(self, phase: Phase, step: int) -> None:
        for feed, uses in zip(self.feeds, self.uses(phase), strict=True):
            if step < phase.stop and feed.caching_runner(phase.name == MASKED):
                feed.fill_cache(np.flatnonzero(uses > 1))

    def uses(self, phase: Phase) -> tuple[Indices, Indices]:
        """In how many of a phase's rows each picture, and each text, occurs."""
        per_epoch = self.order.steps_per_epoch
        first_whole = min(-(-phase.start // per_epoch) * per_epoch, phase.stop)
        whole_epochs = (phase.stop - first_whole) // per_epoch
        visits = np.full(self.pairs.rows, whole_epochs)
        for step in (*range(phase.start, first_whole), *range(first_whole + whole_epochs * per_epoch, phase.stop)):
            visits[self.order.rows_at(step)] += 1
        return self.pairs.uses(visits)

    def parameter_counts(self) -> dict[str, int]:
        """Adapters are trained, but are no part of the model that is saved."""
        sizes = {name: parameter.numel() for name, parameter in self.model.named_parameters()}
        return {
            "parameters": sum(size for name, size in sizes.items() if ".lora_" not in name),
            "trainable_parameters": sum(sizes[name] for name in trainable_parameters(self.model)),
        }

    def chunk_size(self, phase: Phase) -> int:
        # Whole pictures need more memory than the masked ones that the size was chosen for.
        size = self.options.chunk_size or self.pairs.rows
        return max(1, round(size * (1 - self.options.mask))) if phase.name == UNMASKED else size

    def batch(self, step: int, phase: Phase, most_rows: int | None = None) -> ClipBatch:
        chosen = self.pairs.select(
            self.order.rows_at(step)[:most_rows], generator(self.options.seed, "templates", step)
        )
        size, masked = self.chunk_size(phase), phase.name == MASKED
        pictures = self.feeds[0].chunks(chosen.pictures, size, step, masked)
        texts = self.feeds[1].chunks(chosen.texts, size, step, masked)
        preloaded = max(1, _PRELOADED_BYTES // (3 * self.model.config.image.preprocess.size**2 * size))
        for chunk in (*pictures[:preloaded], *texts[:preloaded]):
            chunk.preload()
        return ClipBatch(pictures, texts, chosen.matches)

    def losses(self, batch: ClipBatch, passes: Passes) -> Losses:
        pictures = passes.in_chunks(Chunk.compute, batch.pictures, self.feeds[0].trains)  # [I,E]
        texts = passes.in_chunks(Chunk.compute, batch.texts, self.feeds[1].trains)  # [T,E]
        scale, bias = self.model()
        if self.options.loss == "sigmoid":
            loss, accuracy = sigmoid_loss(pictures, texts, scale, bias, batch.matches)
        else:
            loss, accuracy = softmax_loss(pictures, texts, scale, batch.matches)
        diagnostics = {"batch_accuracy": 100 * accuracy, "temperature": 1 / scale}
        return Losses({"contrastive": loss}, len(batch.matches.pairs), diagnostics)

    def parameter_rule(self, name: str, parameter: nn.Parameter) -> ParameterRule:
        tower_name, _, inner = name.partition(".")
        decays = parameter.ndim > 1 and inner != "positions"
        if not inner:
            return ParameterRule(self.options.head_lr_factor or 1.0, decays)
        tower = self.model.image if tower_name == "image" else self.model.text
        below_head = tower.depth - tower.stage_of(inner)
        share = self.options.layer_decay**below_head if below_head else self.options.head_lr_factor or 1.0
        return ParameterRule(share, decays)

    def after_update(self) -> None:
        # Clamping in the forward pass instead would leave a scale at its limit without a gradient.
        if self.model.log_scale.requires_grad:
            self.model.log_scale.clamp_(0, self._largest_log_scale)
