"""Dividing a run's time between scoring, one-shot pruning and training, before any of them starts."""

from collections.abc import Sequence
from functools import partial

import torch

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.general.inputs import general_inputs
from diptych.distributed import current_world
from diptych.engine.timing import fastest_of
from diptych.methods.shrink.config import ShrinkOptions
from diptych.methods.shrink.fusing import towers_of
from diptych.methods.shrink.picking import TEXTS_PER_IMAGE
from diptych.methods.shrink.stages import Stage
from diptych.models.encoder import Encoder
from diptych.models.transformers_encoder import AnyEncoder

FEWEST_IMAGES, MOST_IMAGES = 32, 1024  # for one-shot; their hidden states are all in memory
_FEWEST_SCORED = 100
_FRACTION_FOR_SCORING = 0.2
_FRACTION_BESIDE_TRAINING = 0.4
# The costs of one-shot pruning, in passes through the whole tower.
_PASSES_FOR_EACH_SAMPLE = 3.0
_PASSES_TO_SURVEY = {"image": 15 * 8, "text": 15 * 25}
_PRODUCTS_TO_SOLVE = 8  # of two square matrices as wide as the MLP, for each layer
_PASSES_TO_FINISH = 100
# Of images and of texts, to try the candidates and refit the pooling.
_PASSES_TO_ROUND = (180, 400)
_PASSES_TO_MERGE = (560, 700)


def seconds_per_item(model: AnyEncoder, train: Dataset) -> tuple[float, float]:
    """To embed an image, and a text."""
    texts = [sample.caption or sample.label for sample in train.samples[:: max(1, len(train.samples) // 24)]][:24]
    seconds = []
    with console.silenced():
        for embed, items in ((model.embed_images, train.images[:8]), (model.embed_texts, texts)):
            local_seconds = fastest_of(2, partial(embed, items))  # type: ignore[arg-type]
            seconds.append(max(current_world().gather(local_seconds)) / len(items))
    return seconds[0], seconds[1]


class Times:
    """In seconds, from a short measurement of the model that is being shrunk."""

    def __init__(self, encoder: Encoder, train: Dataset) -> None:
        self.per_item = seconds_per_item(encoder, train)
        self._towers = towers_of(encoder.model)
        probe = general_inputs("probe")
        probing = len(probe.images) * self.per_item[0] + len(probe.texts) * self.per_item[1]
        self.finishing = _PASSES_TO_FINISH * sum(self.per_item) + 2 * probing / current_world().size
        side = min(1536, 2 * encoder.model.config.image.transformer.width)
        matrix = torch.ones(side, side, device=encoder.runtime.device)
        seconds = fastest_of(3, lambda: (matrix @ matrix)[0, 0].item())
        self._per_cube = max(current_world().gather(seconds)) / side**3

    def scoring(self, splits: Sequence[Dataset]) -> float:
        texts = sum(len({sample.caption for sample in dataset.samples}) + len(dataset.classes) for dataset in splits)
        seconds = sum(len(dataset.images) for dataset in splits) * self.per_item[0] + texts * self.per_item[1]
        return seconds / current_world().size

    def pruning(self, options: ShrinkOptions, stage: Stage, images: int) -> float:
        if not options.has_one_shot:
            return 0.0
        total = 0.0
        for name in (name for budget in stage.budgets for name in budget.towers):
            samples = images if name == "image" else TEXTS_PER_IMAGE * images
            passes = _PASSES_FOR_EACH_SAMPLE * samples + min(_PASSES_TO_SURVEY[name], 4 * samples)
            cubes = sum(layer.mlp_width**3 for layer in self._towers[name].config.transformer.layers)
            per_item = self.per_item[0] if name == "image" else self.per_item[1]
            total += passes * per_item + _PRODUCTS_TO_SOLVE * cubes * self._per_cube
        return total

    def compressing(self, options: ShrinkOptions) -> float:
        if not options.compresses:
            return 0.0
        images, texts = _PASSES_TO_MERGE if options.merge else _PASSES_TO_ROUND
        return images * self.per_item[0] + texts * self.per_item[1]

    def images_to_score(self, parts: Sequence[Dataset], seconds: float) -> int:
        """In each of the held-out `parts`, which are scored before and after."""
        per_image = 2 * self.scoring(parts) / max(len(part.images) for part in parts)
        return max(_FEWEST_SCORED, int(_FRACTION_FOR_SCORING * seconds / per_image))

    def images_to_prune(self, options: ShrinkOptions, stages: list[Stage], seconds: float, trains: bool) -> int:
        if trains:
            seconds *= _FRACTION_BESIDE_TRAINING
        counts = range(FEWEST_IMAGES, MOST_IMAGES + 1, 16)
        fitting = (count for count in counts if sum(self.pruning(options, stage, count) for stage in stages) <= seconds)
        return max(fitting, default=FEWEST_IMAGES)
