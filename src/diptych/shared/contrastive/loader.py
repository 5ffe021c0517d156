"""Opening and scoring a dual encoder. Each method that makes one adds how its checkpoints are opened."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from diptych import console
from diptych.data.reading import read_dataset
from diptych.data.sources.names import Source, split_cap
from diptych.data.text.templates import resolve_templates
from diptych.errors import InputError
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.evaluation.matching import score_matching
from diptych.evaluation.retrieval import Protocol
from diptych.models.encoder import DUAL_ENCODER, Encoder, Pretrained
from diptych.models.loading import load_pretrained
from diptych.models.readability import unreadable_language_warning
from diptych.shared.contrastive.config import DualEvalOptions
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
        encoder = Encoder(self.models.dual_encoder(frozen.model), settings.runtime, settings.workers)
        encoder.model.requires_grad_(False)  # Frozen matrices take a faster way.
        encoder.frames = settings.frames
        return encoder

    def evaluate(
        self, model: Name | LoadedModel, data: Source, options: DualEvalOptions, rows: PartChooser
    ) -> dict[str, Any]:
        if options.protocol not in get_args(Protocol):
            raise InputError(f"--protocol {options.protocol} belongs to a reranker.")
        templates = resolve_templates(options.templates) if options.templates else None
        source, cap = split_cap(data)
        whole = read_dataset(source, options, streams=options.part not in (None, "all"))
        options.require(f"{whole.name} has no captions", whole.has_captions, "protocol")
        options.require(f"{whole.name} has no labels", whole.classes, "templates", "class_names")
        dataset = rows.choose(whole, cap)
        encoder = self.models.open(Encoder, model, options, dataset.images)
        if warning := unreadable_language_warning(dataset.captions, encoder.tokenizer):
            console.warn(warning)
        protocol: Protocol = "own-image" if options.protocol == "own-image" else "any-match"
        scores = score_matching(DistributedEmbedder(encoder), dataset, templates or encoder.model.templates, protocol)
        return scores.values | {"skipped": [asdict(entry) for entry in whole.skipped]}
