"""Opening and scoring a dual encoder. Each method that makes one adds how its checkpoints are opened."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diptych.data.media.images import ImageLike
from diptych.data.sources.names import Source
from diptych.engine.reuse import reusing
from diptych.errors import InputError
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder_kinds import DUAL_ENCODER
from diptych.models.loading import load_pretrained
from diptych.shared.contrastive.config import DualEvalOptions
from diptych.shared.dual_evaluation import evaluate_dual_encoder
from diptych.training.eval_rows import PartChooser
from diptych.training.frozen_models import FrozenModels
from diptych.training.lineage import Name
from diptych.training.loading import LoadedModel, Loader, LoadSettings


class DualEncoderLoader(Loader[Pretrained]):
    KIND = DUAL_ENCODER

    def read(self, folder: Path) -> Pretrained:
        return load_pretrained(folder)

    def load(self, frozen: FrozenModels, settings: LoadSettings) -> Encoder:
        if frozen.encoder is not None:
            raise InputError(f"--encoder would have no effect: {frozen.model} is a dual encoder itself.")
        return self.ready(self.models.dual_encoder(frozen.model), settings)

    def ready(self, parts: Pretrained, settings: LoadSettings) -> Encoder:
        encoder = Encoder(parts, settings.runtime, settings.workers)
        encoder.model.requires_grad_(False)  # Frozen matrices take a faster way.
        encoder.frames = settings.frames
        return encoder

    def evaluate(
        self, model: Name | LoadedModel, data: Source, options: DualEvalOptions, rows: PartChooser
    ) -> dict[str, Any]:
        def open_encoder(images: Sequence[ImageLike]) -> Encoder:
            return reusing(self.models.open(Encoder, model, options, images), fills=True)

        return evaluate_dual_encoder(open_encoder, data, options, rows, DistributedEmbedder)
