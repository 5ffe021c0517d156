"""Distillation, with pruning between its phases, as a task of the loop."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from diptych.data.dataset import Dataset
from diptych.data.media.images import ImageLike
from diptych.data.workers import map_ahead
from diptych.engine.passes import Passes
from diptych.engine.randomness import generator
from diptych.engine.task import Losses, ParameterRule, Phase
from diptych.evaluation.scores import Embedder
from diptych.losses.contrastive import Matches
from diptych.losses.distillation import Sides, affinity_loss, matching_loss
from diptych.methods.shrink.base_models import BaseModels
from diptych.methods.shrink.config import TOWERS, ShrinkOptions
from diptych.methods.shrink.gating import GatedRunner, Gates
from diptych.methods.shrink.picking import Picker, Student, fused, runtime_of
from diptych.methods.shrink.plot import draw_structure
from diptych.methods.shrink.stages import Stage, phases_of, sizes_of
from diptych.methods.shrink.students import Students
from diptych.metrics.ranks import Embeddings
from diptych.models.dual_encoder import DualEncoder
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.runner import TowerRunner
from diptych.models.transfer import to_device
from diptych.shared.contrastive.caching import GradualFill
from diptych.shared.contrastive.feeds import Chunk
from diptych.shared.contrastive.pairs import join_batch
from diptych.shared.contrastive.task import DualBatch, DualTask
from diptych.shared.contrastive.trainable import merge_adapters


@dataclass(frozen=True)
class ShrinkBatch(DualBatch):
    teacher_embeddings: list[Tensor] = field(default_factory=list)  # for each tower, once they are computed


class ShrinkTask(DualTask[ShrinkOptions]):
    def __init__(
        self,
        base: BaseModels,
        sources: Sequence[Dataset],
        templates: Sequence[str],
        options: ShrinkOptions,
        stages: list[Stage],
        picker: Picker,
        students: Students | None,
    ) -> None:
        """Picks the first student. Without `students`, as in a dry run, it is not stored."""
        self.base = base
        self.teacher = base.teacher
        self.stages = stages
        self.options = options
        self._picker = picker
        self._students = students
        self.encoder = base.encoder
        self.has_texts = any(source.has_texts for source in sources)
        self.gates: Gates | None = None
        self._gate_phase: Phase | None = None
        self._entered = stages[0].gated if options.has_gates else stages[0].pruned
        first = self._student(self._entered, lambda: picker.begin(stages[0], base.encoder))
        super().__init__(self._encoder_of(first, stages[0]), sources, templates, options)
        if options.learn_temperature and options.temperature is None:
            self.model.log_scale.data.fill_(math.log(self.teacher.scale))
            self._largest_log_scale = max(self._largest_log_scale, self.model.log_scale.item())

    def phases(self, steps: int, warmup_steps: int) -> list[Phase]:
        *earlier, last = phases_of(self.options, self.stages, steps, warmup_steps)
        return [*earlier, *self._with_closing(last)]

    def begin_phase(self, phase: Phase, step: int) -> None:
        if phase.replaces_model and phase.name != self._entered:
            self._replace_model(phase, step)
        self._gate_phase = phase if self.gates is not None else None
        super().begin_phase(phase, step)
        if step < phase.stop:
            # Embeddings are so small that all are kept, for the next run if not for this one.
            held: tuple[Sequence[Any], ...] = self.inventory.images, self.inventory.strings
            stores = [
                (side, side.store if self.caches_teacher(place) else None)
                for place, side in enumerate(self.teacher.sides)
            ]
            for (side, store), items, (_, uses) in zip(stores, held, self.uses(phase), strict=True):
                if store is not None:
                    GradualFill(side, store, items, uses > 0).take(uses > 0)
            self._cache_streamed(stores, phase, lambda chosen: (chosen.images, chosen.strings))

    def asks_teacher(self, side: int) -> bool:
        options = self.options
        mimics = options.alpha and options.distill_weight
        matches = options.match and options.lock != TOWERS[side]
        return bool(mimics or matches or self.borrows(side)) and (side == 0 or self.has_texts)

    def caches_teacher(self, side: int) -> bool:
        return self.asks_teacher(side) and not self.feeds[side].is_random(masked=False)

    def borrows(self, side: int) -> bool:
        """Whether this tower is the teacher's own, whose embeddings need not be computed twice."""
        return TOWERS[side] in self.base.borrowed

    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings:
        return (self.teacher if self.borrows(0) else self.encoder).embed_images(images)

    def embed_texts(self, texts: Iterable[str]) -> Embeddings:
        return (self.teacher if self.borrows(1) else self.encoder).embed_texts(texts)

    def batch(self, step: int, phase: Phase, most_rows: int | None = None) -> ShrinkBatch:
        return ShrinkBatch(**vars(super().batch(step, phase, most_rows)))

    def embeds(self, side: int) -> bool:
        return not self.borrows(side) and (side == 0 or self.has_texts)

    def losses(self, batch: DualBatch, passes: Passes) -> Losses:
        assert isinstance(batch, ShrinkBatch)
        if self.gates is not None:
            self.gates.draw(generator(self.options.seed, "gates", batch.view.step))
        if not batch.teacher_embeddings:
            batch.teacher_embeddings[:] = [self._teacher_embeddings(side, batch) for side in range(2)]
        sides = []
        for chunks, feed, targets in zip(
            (batch.images, batch.texts), self.feeds, batch.teacher_embeddings, strict=True
        ):
            student = passes.in_chunks(Chunk.compute, chunks, feed.trains) if chunks else targets
            sides.append(torch.cat([student, targets], dim=1))  # so that both are joined alike
        *joined, matches = join_batch(batch.selection, *sides)
        images, teacher_images = joined[0].tensor_split([-self.teacher.width], dim=1)
        texts, teacher_texts = joined[1].tensor_split([-self.teacher.width], dim=1)
        if len(matches.pairs):
            teacher = teacher_images.detach(), teacher_texts.detach()
            terms, diagnostics = self._terms((images, texts), teacher, matches)
        else:  # Every row was unusable.
            terms = {"matching": images.sum() + texts.sum()}
            diagnostics = {}
        if self.gates is not None:
            terms["size"], gate_diagnostics = self.gates(self._ramp(batch.view.step))
            diagnostics |= gate_diagnostics
        return Losses(terms, len(matches.pairs), diagnostics, batch.skipped)

    def parameter_rule(self, name: str, parameter: nn.Parameter) -> ParameterRule:
        if not name.startswith("gates."):
            return super().parameter_rule(name, parameter)
        climbs = name == "gates.multipliers"
        return ParameterRule(decays=False, own_lr=-self.options.multiplier_lr if climbs else self.options.gate_lr)

    def after_update(self) -> None:
        super().after_update()
        if self.gates is not None:
            self.gates.clamp()

    def twin(self, model: DualEncoder) -> Embedder:
        """Another student of this run, to be scored."""
        twin = copy.copy(self)
        twin.use(model)
        return twin

    def use(self, model: DualEncoder) -> None:
        """Take another student for scoring and saving."""
        self.encoder = Encoder(Pretrained(model, self.encoder.tokenizer), self.encoder.runtime, self.encoder.workers)
        self.encoder.image_runner.runtime = runtime_of(self.options, "image", self.encoder)
        self.encoder.text_runner.runtime = runtime_of(self.options, "text", self.encoder)
        self.model = model

    def finish_with(self, encoder: Encoder) -> None:
        """Take a finished model for scoring and saving. Both of its towers are its own."""
        self.base = replace(self.base, borrowed=frozenset())
        self.encoder = encoder
        self.model = encoder.model

    @torch.no_grad()
    def restore_logits(self, is_distilled: bool) -> None:
        """A student that mimics cosines at a fixed scale takes back the scale and bias that they were made for."""
        mimicked = self.teacher.encoder if is_distilled else self.base.encoder
        if isinstance(mimicked, Encoder) and not self.options.learn_temperature and self.options.alpha in (None, 1):
            source = mimicked.model
            self.model.log_scale.copy_(source.log_scale)
            self.model.logit_bias.copy_(source.logit_bias)
            self.model.config = self.model.config.model_copy(update={"loss": source.config.loss})

    def plots(self) -> dict[str, Image.Image]:
        chances = self.gates.chances() if self.gates is not None else {}
        return {"structure": draw_structure(self.base.config, self.model.config, chances)}

    def _terms(self, student: Sides, teacher: Sides, matches: Matches) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        options = self.options
        terms = {}
        diagnostics: dict[str, Tensor] = {}
        if options.distill_weight and options.alpha is not None:
            contrast, diagnostics = self._contrast(*student, matches)
            if options.alpha < 1:
                terms["contrastive"] = options.distill_weight * (1 - options.alpha) * contrast
            if options.alpha > 0:
                scale = self.model()[0]
                affinity = affinity_loss(
                    student, teacher, scale, self.teacher.scale if options.learn_temperature else scale
                )
                terms["affinity"] = options.distill_weight * options.alpha * affinity
        if options.match:
            trained = [side for side in range(2) if self.embeds(side) and options.lock != TOWERS[side]]
            gaps = [matching_loss(student[side], teacher[side]) for side in trained]
            terms["matching"] = options.match * torch.stack(gaps).mean()
        return terms, diagnostics

    def _teacher_embeddings(self, side: int, batch: DualBatch) -> Tensor:
        items: Sequence[Any] = batch.selection.images if side == 0 else batch.selection.strings
        if not self.asks_teacher(side):
            embeddings = np.zeros((len(items), self.teacher.width), np.float32)
        elif self.caches_teacher(side):
            embeddings = self.teacher.sides[side].embeddings(items)
        else:
            # The teacher sees the student's crop, at its own size and without masks.
            rules = self.model.config.image.preprocess
            rules = rules.model_copy(update={"size": self.teacher.image_size or max(rules.size, 224)})
            crops = (
                map_ahead(
                    lambda image: self._images.augmented(image, batch.view, rules), items[part], self.encoder.workers
                )
                for part in self.teacher.sides[0].batches(items)
            )
            embeddings = np.concatenate(
                [self.teacher.sides[0].live(list(map(Image.fromarray, part))) for part in crops]
            )
        return to_device(torch.from_numpy(embeddings), self.encoder.runtime.device)

    def _ramp(self, step: int) -> float:
        first = self._gate_phase.start if self._gate_phase else 0
        return min(1.0, (step - first + 1) / (self.options.ramp_steps or math.inf))

    def _replace_model(self, phase: Phase, step: int) -> None:
        stage = next(stage for stage in self.stages if phase.name in (stage.gated, stage.pruned))

        def pick() -> Student:
            merge_adapters(self.model)
            if self.gates is None:
                return self._picker.begin(stage, self.encoder)
            return Student(fused(self.model, self.gates, to_size=True))

        # Past the phase's start, the weights that it was picked from are gone.
        with self.sharding.whole():
            student = self._student(phase.name, pick if step == phase.start else None)
        self._adopt(self._encoder_of(student, stage))
        self._entered = phase.name
        for tower in (self.model.image, self.model.text):
            tower.transformer.set_compiled(bool(self.options.compile))

    def _student(self, name: str, pick: Callable[[], Student] | None) -> Student:
        if self._students is not None:
            return self._students.get(name, pick)
        assert pick is not None
        return pick()

    def _encoder_of(self, student: Student, stage: Stage) -> Encoder:
        self.gates = None
        if student.logits is not None:
            self.gates = Gates(sizes_of(student.model), self.options.gate, stage.budgets)
            student.model.gates = self.gates
            self.gates.load_state_dict(student.logits)
        return Encoder(Pretrained(student.model, self.encoder.tokenizer), self.encoder.runtime, self.encoder.workers)

    def _runner(self, name: str, plain: TowerRunner) -> TowerRunner:
        runtime = runtime_of(self.options, name, self.encoder)
        if self.gates is not None and name in self.gates.towers:
            return GatedRunner(plain.tower, runtime, self.gates, name)
        plain = plain.uncached(runtime)
        return plain if name in self.base.borrowed else super()._runner(name, plain)
