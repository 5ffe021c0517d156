"""Each stage's student, pruned as --pick says."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from diptych.data.dataset import Dataset
from diptych.engine.randomness import generator, seeded
from diptych.forgetting.anchoring import is_general
from diptych.methods.shrink.allocation import allocate, block_fraction, even_layers, whole_sizes
from diptych.methods.shrink.config import ShrinkOptions
from diptych.methods.shrink.fusing import TowerParts, fuse, leading_gates, parts_of, towers_of, with_towers
from diptych.methods.shrink.gating import Gates
from diptych.methods.shrink.general_samples import general_images, general_texts
from diptych.methods.shrink.inheritance import inherit, inherit_within
from diptych.methods.shrink.one_shot import Surgery
from diptych.methods.shrink.sizes import Budget
from diptych.methods.shrink.stages import Stage, sizes_of
from diptych.methods.shrink.token_embeddings import with_compact_words
from diptych.models.dual_encoder import DualEncoder, Weights
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.runtime import Runtime
from diptych.shared.contrastive.pairs import training_texts

TEXTS_PER_IMAGE = 2
_GENERAL_FRACTION = {"image": 0.4, "text": 0.6}  # of the calibration samples
_FEWEST_GENERAL = 64
_ONE_SHOT_BEFORE_GATES = 0.8  # of a stage's cut


@dataclass(frozen=True)
class Student:
    model: DualEncoder
    logits: Weights | None = None  # that its gates start from, if it is to have any


class Picker:
    def __init__(self, options: ShrinkOptions, train: Dataset, templates: Sequence[str], is_rough: bool) -> None:
        """A dry run `is_rough`: it needs a student of the right size, not a good one."""
        self._options = options
        self._train = train
        self._templates = templates
        self._is_rough = is_rough

    def begin(self, stage: Stage, encoder: Encoder) -> Student:
        options = self._options
        model = encoder.model
        if options.word_rank and model.config.text.compact_words is None:
            text = with_compact_words(parts_of(model.text), options.word_rank, encoder.tokenizer, self._texts())
            model = with_towers(model, {"text": text})
            encoder = Encoder(Pretrained(model, encoder.tokenizer), encoder.runtime, encoder.workers)
        if options.pick == "manual":
            return Student(with_towers(model, self._inherited(stage, model)))
        towers: dict[str, TowerParts] = {}
        rankings: dict[str, Any] = {}  # by tower, what the gates start from
        if options.has_one_shot:
            for budget in stage.budgets:
                with seeded(encoder.runtime.device, options.seed, "calibration", stage.number):
                    self._one_shot(budget, stage, encoder, towers, rankings)
        model = with_towers(model, towers)
        if not options.has_gates:
            return Student(model)
        gates = Gates(sizes_of(model), options.gate, stage.budgets)
        for name, (orders, kept) in rankings.items():
            gates.towers[name].start_half_open(orders, kept)
        return Student(model, dict(gates.state_dict()))

    def _inherited(self, stage: Stage, model: DualEncoder) -> dict[str, TowerParts]:
        parts = {name: parts_of(tower) for name, tower in towers_of(model).items()}
        choice = self._options.layer_choice
        towers = {name: inherit(parts[name], *shape, choice) for name, shape in stage.shapes.items()}
        sizes = sizes_of(model)
        whole = whole_sizes(sizes)
        for budget in stage.budgets:
            for name in budget.towers:
                parameters = round(whole[name] * budget.parameters / budget.current(whole))
                towers[name] = inherit_within(parts[name], sizes[name], parameters, choice)
        return towers

    def _one_shot(
        self, budget: Budget, stage: Stage, encoder: Encoder, towers: dict[str, TowerParts], rankings: dict[str, Any]
    ) -> None:
        sizes = sizes_of(encoder.model)
        whole = towers_of(encoder.model)
        now = budget.current(whole_sizes(sizes))
        first = budget
        if self._options.has_gates:
            # Gates can narrow the embeddings too, so their part may be more than the blocks have.
            spare = budget.current(
                {name: size.blocks(size.shape.width, size.shape.layers) for name, size in sizes.items()}
            )
            cut = _ONE_SHOT_BEFORE_GATES * min(now - budget.parameters, spare)
            first = Budget(budget.towers, round(now - cut), budget.original)
        fraction = block_fraction(first, sizes)
        if self._is_rough:
            for name in budget.towers:
                shape = sizes[name].shape
                towers[name] = fuse(
                    parts_of(whole[name]), leading_gates(shape, shape.width, even_layers(shape, fraction))
                )
            return
        surgeries = {
            name: Surgery(
                name, whole[name], self._inputs(name, stage, encoder), runtime_of(self._options, name, encoder)
            )
            for name in budget.towers
        }
        curves = {name: surgery.survey(fraction) for name, surgery in surgeries.items()}
        kept = allocate(first, curves, sizes)
        finally_kept = kept if first is budget else allocate(budget, curves, sizes)
        for name in budget.towers:
            towers[name], orders = surgeries.pop(name).prune(kept[name])
            rankings[name] = orders, finally_kept[name]

    def _texts(self) -> Sequence[str]:
        return training_texts(self._train, self._templates)

    def _inputs(self, name: str, stage: Stage, encoder: Encoder) -> list[Any]:
        count = self._options.calibration or 0
        random = generator(self._options.seed, f"{name} samples", stage.number)
        own: Sequence[Any] = self._train.images if name == "image" else self._texts()
        if name == "text":
            count *= TEXTS_PER_IMAGE
        general = round(count * _GENERAL_FRACTION[name]) if is_general(encoder.model) else 0
        items = [own[place] for place in random.permutation(len(own))[: count - general]]
        if general:
            general = min(general, max(_FEWEST_GENERAL, 2 * len(items)))
            items += (
                general_images(general, random)
                if name == "image"
                else general_texts(general, encoder.tokenizer, random)
            )
            items = [items[place] for place in random.permutation(len(items))]
        if len(items) == 1:
            items = items * 2  # One is fitted, and one held out.
        if name == "text":
            items = encoder.tokenizer.encode(items).ids
        batches = encoder.image_batches(len(items)) if name == "image" else encoder.text_batches(items)
        load: Any = encoder.load_images if name == "image" else encoder.load_texts
        ends = np.linspace(0, len(items), min(len(items), max(8, len(batches))) + 1).round().astype(int)
        return [load(items[start:stop]) for start, stop in pairwise(ends)]


def fused(model: DualEncoder, gates: Gates, to_size: bool) -> DualEncoder:
    towers = towers_of(model)
    return with_towers(
        model,
        {name: fuse(parts_of(towers[name]), tower_gates) for name, tower_gates in gates.discrete(to_size).items()},
    )


def runtime_of(options: ShrinkOptions, part: str, encoder: Encoder) -> Runtime:
    """Of a student's tower while it is pruned and trained, which is in floats."""
    precision = getattr(options, f"{part}_precision") or options.precision
    return Runtime(encoder.runtime.device, encoder.runtime.precision if precision == "int8" else precision)
