"""Contrastive training as a task of the loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
from torch import nn

from diptych.data.dataset import Dataset, Skipped, union
from diptych.data.images import Picture, open_image
from diptych.data.mixture import Mixture
from diptych.dual.caching import cache_held, cache_streamed
from diptych.dual.config import DualOptions
from diptych.dual.feeds import Chunk, Feed, PictureFeed, TextFeed, View
from diptych.dual.inventory import Inventory
from diptych.dual.pairs import Pairs, Selection, join_batch
from diptych.dual.tuning import prepare_for_training
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen import CachingRunner
from diptych.engine.passes import Passes
from diptych.engine.randomness import generator
from diptych.engine.task import Losses, ParameterRule, Phase, Task, trainable_parameters
from diptych.losses.contrastive import sigmoid_loss, softmax_loss
from diptych.metrics.ranks import Indices
from diptych.models.encoder import Encoder
from diptych.team import current_team

Config = TypeVar("Config", bound=DualOptions)
MASKED, UNMASKED = "masked", "unmasked"
_LARGEST_LOG_SCALE = math.log(100)
_PRELOADED_BYTES = 1 << 29  # of pixels in a batch; chunks beyond this are loaded when they are computed


@dataclass(frozen=True)
class DualBatch:
    pictures: list[Chunk]
    texts: list[Chunk]
    selection: Selection
    skipped: list[Skipped]


class DualTask(Task[DualBatch], Generic[Config]):
    def __init__(self, encoder: Encoder, sources: Sequence[Dataset], templates: Sequence[str], options: Config) -> None:
        """Prepares `encoder` in place. From here on it, too, takes its locked stages from the cache."""
        assert options.batch_size is not None
        self.encoder, self.options, self.templates, self._team = encoder, options, templates, current_team()
        self.module = self.model = encoder.model
        self.pairs = Pairs(union(sources), templates, encoder.tokenizer)
        self.order = Mixture(sources, options.weight, options.batch_size * options.accumulate, options.seed)
        self.start_label_scale = self.model.label_scale
        self.locked = prepare_for_training(self.model, options)
        cache = FeatureCache() if options.feature_cache else None
        if self.locked["image"]:
            encoder.image_runner = CachingRunner(self.model.image, encoder.runtime, self.locked["image"], cache)
        if self.locked["text"]:
            encoder.text_runner = CachingRunner(self.model.text, encoder.runtime, self.locked["text"], cache)
        self._pictures = PictureFeed(encoder, options)
        self.feeds: tuple[Feed[Any], Feed[Any]] = self._pictures, TextFeed(encoder, options)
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

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.order.held, self.templates, self.encoder.tokenizer)

    def begin_phase(self, phase: Phase, step: int) -> None:
        stores = [feed.store(phase.name == MASKED) for feed in self.feeds]
        if step >= phase.stop or not any(store is not None for store in stores):
            return
        for feed, store, (items, uses) in zip(self.feeds, stores, self.uses(phase), strict=True):
            if store is not None:
                cache_held(feed, store, [items[place] for place in np.flatnonzero(uses > 1).tolist()])
        drawn, recurring = self.order.streamed(phase.start, phase.stop)
        if recurring:
            steps = range(phase.start, phase.start + math.ceil((phase.stop - phase.start) * recurring / drawn))
            cache_streamed(list(zip(self.feeds, stores, strict=True)), steps, lambda one: self._items_at(one, phase))

    def uses(self, phase: Phase) -> list[tuple[Sequence[Any], Indices]]:
        """The pictures in memory with the number of a phase's rows in which each occurs, and the same for texts."""
        pictures, texts = self.inventory.uses(self.order.visits(phase.start, phase.stop))
        return [(self.inventory.pictures, pictures), (self.inventory.texts, texts)]

    def parameter_counts(self) -> dict[str, int]:
        """Adapters are trained, but are no part of the model that is saved."""
        sizes = {name: parameter.numel() for name, parameter in self.model.named_parameters()}
        return {
            "parameters": sum(size for name, size in sizes.items() if ".lora_" not in name),
            "trainable_parameters": sum(sizes[name] for name in trainable_parameters(self.model)),
        }

    def chunk_size(self, phase: Phase) -> int:
        # Whole pictures need more memory than the masked ones that the size was chosen for.
        size = self.options.chunk_size or self.order.rows
        return max(1, round(size * (1 - self.options.mask))) if phase.name == UNMASKED else size

    def shrink_chunks(self, batch: DualBatch, phase: Phase) -> int | None:
        largest = max(len(chunk.keys) for chunk in (*batch.pictures, *batch.texts))
        if largest == 1:
            return None
        whole = largest // 2 / (1 - self.options.mask) if phase.name == UNMASKED else largest // 2
        self.options = self.options.replace(chunk_size=int(whole))
        return int(whole)

    def batch(self, step: int, phase: Phase, most_rows: int | None = None) -> DualBatch:
        size, view = self.chunk_size(phase), View(step, phase.name == MASKED, {})
        preloaded = max(1, _PRELOADED_BYTES // (3 * self.model.config.image.preprocess.size**2 * size))
        chosen, skipped = self._select(view, preloaded * size, most_rows)
        pictures = self.feeds[0].chunks(chosen.pictures, size, view)
        texts = self.feeds[1].chunks(chosen.texts, size, view)
        for chunk in (*pictures[:preloaded], *texts[:preloaded]):
            chunk.preload()
        return DualBatch(pictures, texts, chosen, skipped)

    def losses(self, batch: DualBatch, passes: Passes) -> Losses:
        pictures = passes.in_chunks(Chunk.compute, batch.pictures, self.feeds[0].trains)
        texts = passes.in_chunks(Chunk.compute, batch.texts, self.feeds[1].trains)
        pictures, texts, matches = join_batch(batch.selection, pictures, texts)  # [I,E], [T,E]
        scale, bias = self.model()
        if not len(matches.pairs):  # Every row was unusable.
            loss = accuracy = pictures.sum() + texts.sum()
        elif self.options.loss == "sigmoid":
            loss, accuracy = sigmoid_loss(pictures, texts, scale, bias, matches)
        else:
            loss, accuracy = softmax_loss(pictures, texts, scale, matches)
        diagnostics = {"batch_accuracy": 100 * accuracy, "temperature": 1 / scale}
        return Losses({"contrastive": loss}, len(matches.pairs), diagnostics, batch.skipped)

    def _select(self, view: View, most_decoded: int, most_rows: int | None) -> tuple[Selection, list[Skipped]]:
        store = self._pictures.store(view.masked)

        def decode(picture: Picture) -> None:
            """A streamed picture is checked by decoding it, so its pixels are kept as far as there is room."""
            if store is not None and picture.key in store:
                return
            if len(view.decoded) < most_decoded:
                view.decoded[picture.key] = self._pictures.pixels(picture, view)
            else:
                open_image(picture, smallest_side=1)

        drawn = self.order.draw(view.step, self._team, self.encoder.workers, decode, most_rows)
        return self.pairs.select(drawn, generator(self.options.seed, "templates", view.step)), drawn.skipped

    def _items_at(self, step: int, phase: Phase) -> tuple[Sequence[Any], Sequence[Any]]:
        chosen = self._select(View(step, phase.name == MASKED, {}), 0, None)[0]
        return chosen.pictures, chosen.texts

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
