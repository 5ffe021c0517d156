"""Opening and scoring a vision-language model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from diptych.data.sources.names import Source, split_cap
from diptych.data.writers.captions import write_captions
from diptych.data.writers.tables import check_target, path_from, write_table
from diptych.distributed import current_world
from diptych.engine.run_folder import RunFolder, RunRecord, checkpoint_at
from diptych.errors import InputError
from diptych.evaluation.scores import Scores
from diptych.methods.vlm.config import VlmEvalOptions
from diptych.methods.vlm.data import kind_of, read_exchanges
from diptych.methods.vlm.folder import vlm_at_checkpoint
from diptych.methods.vlm.prompts import fitting_prompts
from diptych.methods.vlm.scores import Scorer
from diptych.methods.vlm.summary import describe_baseline
from diptych.models.decoding_options import DecodingOptions
from diptych.models.folder_kinds import VLM
from diptych.shared.vlm.folder import VlmParts
from diptych.shared.vlm.model import VisionLanguageModel
from diptych.training.eval_rows import PartChooser
from diptych.training.frozen_models import FrozenModels
from diptych.training.lineage import Name
from diptych.training.loading import LoadedModel, Loader, LoadSettings


class VlmLoader(Loader[VlmParts]):
    KIND = VLM

    def parts(self, name: Name) -> VlmParts:
        """A model of the hub's keeps its name."""
        self.models.require_kind(name, VLM)
        return VlmParts.read(name) if checkpoint_at(name) is None else super().parts(name)

    def read(self, folder: Path) -> VlmParts:
        return VlmParts.read(folder)

    def at_checkpoint(self, run: RunFolder, record: RunRecord, step: int) -> VlmParts:
        return vlm_at_checkpoint(run, step)

    def load(self, frozen: FrozenModels, settings: LoadSettings) -> VisionLanguageModel:
        if frozen.encoder is not None:
            raise InputError("--encoder would have no effect: a vision-language model has its own vision tower.")
        return VisionLanguageModel.of(self.parts(frozen.model), settings.runtime, settings.frames)

    def evaluate(
        self, model: Name | LoadedModel, data: Source, options: VlmEvalOptions, rows: PartChooser
    ) -> dict[str, Any]:
        if options.out is not None:
            check_target(options.out)
        config = model.config if isinstance(model, VisionLanguageModel) else self.parts(model).config  # type: ignore[arg-type]
        fields = options.fields or (config.prompts.fields if config else ())
        source, cap = split_cap(data)
        whole = read_exchanges(source, options, fields)
        dataset = rows.choose(whole, cap)
        kinds = set(map(kind_of, dataset.samples))
        options.require("it belongs to captions", "caption" in kinds, *DecodingOptions.model_fields)
        options.require("conversations have their own prompts", kinds != {"conversation"}, "instruction")
        vlm = self.models.open(VisionLanguageModel, model, options, dataset.images)
        vlm.rules(options)
        fitting = fitting_prompts(dataset.samples, fields)
        if not vlm.is_tuned and options.instruction is None:
            rows.notes.append(
                f"This is {describe_baseline(None, fitting, dataset).rstrip('.')}. --instruction tells it otherwise."
            )
        scores = Scorer(vlm, fitting, options).score_also_blind(dataset)
        if (out := options.out) is not None:
            current_world().on_main_process(lambda: _write(out, scores, source))
        return rows.described(scores, dataset) | {"skipped": [asdict(entry) for entry in whole.skipped]}


def _write(out: Path, scores: Scores, source: Source) -> None:
    if not scores.answers:
        images = [caption.image for caption in scores.captions]
        write_captions(out, images, [caption.text for caption in scores.captions], [source])
        return
    columns = ("text", "answer", "confidence", "truth", "score")
    rows = [
        {"image": path_from(out.parent, answer.image)} | {name: getattr(answer, name) for name in columns}
        for answer in scores.answers
    ]
    write_table(out, rows)
