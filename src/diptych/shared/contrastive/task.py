"""Contrastive training as a task of the loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from diptych.data.dataset import Dataset, Skipped, union
from diptych.data.media.images import ImageRef
from diptych.data.sampling.mixture import Mixture
from diptych.distributed import current_world
from diptych.engine.feature_cache import FeatureCache, FeatureStore
from diptych.engine.frozen import CachingRunner
from diptych.engine.parallel import Sharding
from diptych.engine.passes import Passes
from diptych.engine.randomness import generator
from diptych.engine.task import Losses, ParameterRule, Phase, Task, trainable_parameters
from diptych.losses.contrastive import Matches, sigmoid_loss, softmax_loss
from diptych.metrics.ranks import Indices
from diptych.models.dual_encoder import count_parameters
from diptych.models.encoder import Encoder
from diptych.models.runner import TowerRunner
from diptych.shared.contrastive.caching import Cacheable, FillAhead, GradualFill, cache_streamed, stretch_for
from diptych.shared.contrastive.config import DualOptions
from diptych.shared.contrastive.feeds import Chunk, Feed, ImageFeed, TextFeed, View
from diptych.shared.contrastive.inventory import Inventory
from diptych.shared.contrastive.pairs import Pairs, Selection, join_batch
from diptych.shared.contrastive.trainable import prepare_for_training

Config = TypeVar("Config", bound=DualOptions)
MASKED, UNMASKED = "masked", "unmasked"
_LARGEST_LOG_SCALE = math.log(100)
_PRELOADED_BYTES = 1 << 29  # of pixels in a batch; chunks beyond this are loaded when they are computed


@dataclass(frozen=True)
class DualBatch:
    images: list[Chunk]
    texts: list[Chunk]
    selection: Selection
    skipped: list[Skipped]
    view: View

    @property
    def sides(self) -> list[list[Chunk]]:
        """All that a step computes, for each tower."""
        return [self.images, self.texts]


class DualTask(Task[DualBatch], Generic[Config]):
    options: Config
    order: Mixture

    def __init__(self, encoder: Encoder, sources: Sequence[Dataset], templates: Sequence[str], options: Config) -> None:
        """Prepares `encoder` in place. From here on it, too, takes its locked stages from the cache."""
        assert options.batch_size is not None
        self.options = options
        self.templates = templates
        self._world = current_world()
        self.runtime = encoder.runtime
        self.pairs = Pairs(union(sources), templates, encoder.tokenizer)
        rows = options.batch_size * options.accumulate
        self.order = Mixture(sources, options.weight, rows, options.seed, options.captions_per_image)
        self._fill: FillAhead | None = None
        self._adopt(encoder)

    def _adopt(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.module = self.model = encoder.model
        self.locked = prepare_for_training(self.model, self.options)
        encoder.image_runner = self._runner("image", encoder.image_runner)
        encoder.text_runner = self._runner("text", encoder.text_runner)
        self._images = ImageFeed(encoder, self.options)
        self.feeds: tuple[Feed[Any], Feed[Any]] = self._images, TextFeed(encoder, self.options)
        self.sharding = Sharding(self.module, encoder.runtime.device, self.options.strategy == "fsdp")
        # SigLIP's scale is above CLIP's limit to begin with.
        self._largest_log_scale = max(_LARGEST_LOG_SCALE, self.model.log_scale.item())

    def _runner(self, name: str, plain: TowerRunner) -> TowerRunner:
        cache = FeatureCache() if self.options.feature_cache else None
        return CachingRunner(plain, self.locked[name], cache) if self.locked[name] else plain

    def is_masked(self, phase: Phase) -> bool:
        return self.options.masks and phase.name != UNMASKED

    def phases(self, steps: int, warmup_steps: int) -> list[Phase]:
        return self._with_closing(Phase(MASKED if self.options.masks else "main", 0, steps, warmup_steps))

    def _with_closing(self, last: Phase) -> list[Phase]:
        """Under masking, the last phase gives its end to whole inputs."""
        closing = min(math.ceil(last.stop * self.options.unmasked_share - 1e-9), last.stop - last.start - 1)
        if not self.options.masks or closing <= 0:
            return [last]
        unmasked = Phase(UNMASKED, last.stop - closing, last.stop, closing // 5, self.options.unmasked_lr_factor)
        return [replace(last, stop=unmasked.start), unmasked]

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.order.held, self.templates, self.encoder.tokenizer)

    def begin_phase(self, phase: Phase, step: int) -> None:
        stores = [(feed, feed.store(self.is_masked(phase))) for feed in self.feeds]
        fills: dict[int, GradualFill] = {}
        steps = range(phase.start, phase.stop)
        if step < phase.stop and any(store is not None for _, store in stores):
            for side, ((feed, store), (items, uses)) in enumerate(zip(stores, self.uses(phase), strict=True)):
                if store is not None:
                    fills[side] = GradualFill(feed, store, items, uses > 1)
            self._cache_streamed(stores, phase, lambda selection: (selection.images, selection.texts))

        def due_in(coming: range) -> list[NDArray[np.bool_]]:
            return [uses > 0 for _, uses in self.uses(replace(phase, start=coming.start, stop=coming.stop))]

        stretch = stretch_for(steps, self.order.steps_per_epoch, self.encoder.runtime.device)
        self._fill = FillAhead(fills, steps, stretch, due_in)

    def prepare(self, step: int, phase: Phase) -> int:
        return phase.stop if self._fill is None else self._fill.reach(step)

    def _cache_streamed(
        self,
        stores: Sequence[tuple[Cacheable, FeatureStore | None]],
        phase: Phase,
        items_of: Callable[[Selection], Sequence[Any]],
    ) -> None:
        """Cache the streamed items that the phase comes back to."""
        drawn, recurring = self.order.streamed(phase.start, phase.stop)
        if recurring:
            steps = range(phase.start, phase.start + math.ceil((phase.stop - phase.start) * recurring / drawn))
            masked = self.is_masked(phase)
            cache_streamed(stores, steps, lambda step: items_of(self._select(View(step, masked, {}), 0, None)[0]))

    def uses(self, phase: Phase) -> list[tuple[Sequence[Any], Indices]]:
        """The images in memory with the number of a phase's rows in which each occurs, and the same for texts."""
        images, texts = self.inventory.uses(self.order.visits(phase.start, phase.stop))
        return [(self.inventory.images, images), (self.inventory.texts, texts)]

    def parameter_counts(self) -> dict[str, int]:
        """Adapters are trained, but are no part of the model that is saved."""
        trained = sum(parameter.numel() for parameter in trainable_parameters(self.model).values())
        return {"parameters": count_parameters(self.model), "trainable_parameters": trained}

    def chunk_size(self, phase: Phase) -> int:
        # Whole images need more memory than the masked ones that the size was chosen for.
        size = self.options.chunk_size or self.order.rows
        return max(1, round(size * (1 - self.options.mask))) if phase.name == UNMASKED else size

    def shrink_chunks(self, batch: DualBatch, phase: Phase) -> int | None:
        largest = max(len(chunk.keys) for side in batch.sides for chunk in side)
        if largest == 1:
            return None
        whole = largest // 2 / (1 - self.options.mask) if phase.name == UNMASKED else largest // 2
        self.options = self.options.replace(chunk_size=int(whole))
        return int(whole)

    def embeds(self, side: int) -> bool:
        """Whether a step runs the image tower (0) or the text tower (1)."""
        return True

    def batch(self, step: int, phase: Phase, most_rows: int | None = None) -> DualBatch:
        size = self.chunk_size(phase)
        view = View(step, self.is_masked(phase), {})
        preloaded = max(1, _PRELOADED_BYTES // (3 * self.model.config.image.preprocess.size**2 * size))
        selection, skipped = self._select(view, preloaded * size, most_rows)
        images = self.feeds[0].chunks(selection.images, size, view) if self.embeds(0) else []
        texts = self.feeds[1].chunks(selection.texts, size, view) if self.embeds(1) else []
        for chunk in (*images[:preloaded], *texts[:preloaded]):
            chunk.preload()
        return DualBatch(images, texts, selection, skipped, view)

    def losses(self, batch: DualBatch, passes: Passes) -> Losses:
        images = passes.in_chunks(Chunk.compute, batch.images, self.feeds[0].trains)
        texts = passes.in_chunks(Chunk.compute, batch.texts, self.feeds[1].trains)
        images, texts, matches = join_batch(batch.selection, images, texts)  # [I,E], [T,E]
        loss, diagnostics = self._contrast(images, texts, matches)
        return Losses({"contrastive": loss}, len(matches.pairs), diagnostics, batch.skipped)

    def _contrast(self, images: Tensor, texts: Tensor, matches: Matches) -> tuple[Tensor, dict[str, Tensor]]:
        scale, bias = self.model()
        if not len(matches.pairs):  # Every row was unusable.
            loss = images.sum() + texts.sum()
            accuracy = loss
        elif self.options.loss == "sigmoid":
            loss, accuracy = sigmoid_loss(images, texts, scale, bias, matches)
        else:
            loss, accuracy = softmax_loss(images, texts, scale, matches)
        return loss, {"batch_accuracy": 100 * accuracy, "temperature": 1 / scale}

    def _select(self, view: View, most_decoded: int, most_rows: int | None) -> tuple[Selection, list[Skipped]]:
        store = self._images.store(view.masked)

        def decode(image: ImageRef) -> None:
            """The threads that check streamed images also make their pixels, as far as there is room."""
            if (store is None or image.cache_key not in store) and len(view.decoded) < most_decoded:
                view.decoded[image.key] = self._images.pixels(image, view)

        drawn = self.order.draw(view.step, self._world, self.encoder.workers, decode, most_rows)
        return self.pairs.select(drawn, generator(self.options.seed, "templates", view.step)), drawn.skipped

    def parameter_rule(self, name: str, parameter: nn.Parameter) -> ParameterRule:
        tower_name, _, inner = name.partition(".")
        decays = parameter.ndim > 1 and inner != "positions"
        if not inner:
            return ParameterRule(self.options.head_lr_factor or 1.0, decays)
        tower = self.model.image if tower_name == "image" else self.model.text
        below_head = tower.depth - tower.stage_of(inner)
        if below_head:
            return ParameterRule(self.options.layer_decay**below_head, decays)
        return ParameterRule(self.options.head_lr_factor or 1.0, decays)

    def after_update(self) -> None:
        # Clamping in the forward pass instead would leave a scale at its limit without a gradient.
        if self.model.log_scale.requires_grad:
            self.model.log_scale.clamp_(0, self._largest_log_scale)
