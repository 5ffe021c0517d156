"""Opening and scoring a caption model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch.nn.functional import normalize

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.reading import read_dataset
from diptych.data.sources.names import Source, name_of, split_cap
from diptych.data.text.corpus import Corpus
from diptych.data.text.corpus_files import CorpusFile
from diptych.data.writers.captions import write_captions
from diptych.data.writers.tables import check_target
from diptych.distributed import current_world
from diptych.engine.run_folder import RunFolder, RunRecord, checkpoint_at
from diptych.errors import InputError
from diptych.evaluation.captions import score_captions
from diptych.methods.caption.config import CaptionEvalOptions
from diptych.methods.caption.evaluation import captions_for
from diptych.methods.caption.folder import captioner_at_checkpoint, encoder_name, read_captioner
from diptych.methods.caption.model import Captioner, CaptionParts
from diptych.methods.caption.scored_data import checked_language, language_among, seen_notes
from diptych.methods.caption.shape import CAPTIONER
from diptych.shared.frozen_embeddings import embeddings_of
from diptych.training.eval_rows import PartChooser
from diptych.training.frozen_models import FrozenModels
from diptych.training.lineage import Name
from diptych.training.loading import LoadedModel, Loader, LoadSettings, model_folder


class CaptionLoader(Loader[CaptionParts]):
    KIND = CAPTIONER

    def read(self, folder: Path) -> CaptionParts:
        return read_captioner(folder)

    def at_checkpoint(self, run: RunFolder, record: RunRecord, step: int) -> CaptionParts:
        return captioner_at_checkpoint(run, step)

    def load(self, frozen: FrozenModels, settings: LoadSettings) -> Captioner:
        parts = self.parts(frozen.model)
        config = parts.decoder.config
        stored = _stored_encoder(frozen.model, parts)
        encoder = self.models.stored_encoder(frozen, stored, config.encoder_fingerprint, settings)
        if encoder.width != config.space.width:
            raise InputError(f"The encoder of {frozen.model} is not the one that it was trained with.")
        return Captioner(parts, encoder, settings.frames)

    def with_encoder_name(self, name: Name, encoder: str | None) -> tuple[CaptionParts, str]:
        """For a run that goes on from it. `encoder` may be a copy of its encoder."""
        parts = self.parts(name)
        stored = _stored_encoder(name, parts)
        fingerprint = parts.decoder.config.encoder_fingerprint
        return parts, self.models.stored_encoder_name(FrozenModels(name, encoder), stored, fingerprint)

    def evaluate(
        self, model: Name | LoadedModel, data: Source, options: CaptionEvalOptions, rows: PartChooser
    ) -> dict[str, Any]:
        options.require("it belongs to a dual encoder", False, "label_column", "class_names")
        options.check_decoding()
        if options.out is not None:
            check_target(options.out)
        source, cap = split_cap(data)
        named = [options.lang] if options.lang else []
        file = CorpusFile(source, options, named, secondary=False)
        options = options.with_defaults(lang=next(iter(file.chosen_columns(named)), None))
        all_rows = read_dataset(source, file.options_for(options.lang))
        dataset = rows.choose(all_rows, cap, has_texts=True)
        captioner = self.models.open(Captioner, model, options, dataset.images)
        scores = _score_captioner(captioner, dataset, source, options, rows)
        return scores | {"skipped": [asdict(entry) for entry in all_rows.skipped]}


def _stored_encoder(name: Name, parts: CaptionParts) -> str:
    checkpoint = checkpoint_at(name)
    return encoder_name(checkpoint[0].model if checkpoint else model_folder(name).resolve(), parts.decoder.config)


def _score_captioner(
    model: Captioner, dataset: Dataset, source: Source, options: CaptionEvalOptions, rows: PartChooser
) -> dict[str, Any]:
    model.rules(options)
    about = name_of(source), dataset.captions
    language = checked_language(options.lang, *about) if options.lang else language_among(model.languages, *about)
    pairs = Corpus.of_pairs(dataset, language)
    for note in seen_notes(pairs, rows.seen.trained):
        console.warn(note)
    images: list[Any] = list(pairs.inputs.values())
    embeddings = embeddings_of(images, model.encoder, model.frames)
    captions = captions_for(model, pairs, embeddings, options)
    clip_embeddings = None
    if options.clip_score and model.can_read(captions):
        texts = embeddings_of(captions, model.encoder, 1)[:, 0]
        clip_embeddings = normalize(embeddings.mean(1), dim=1).numpy(), texts.numpy()
    elif options.clip_score:
        console.note(f"There is no CLIPScore, since the encoder does not read '{language}'.")
    if (out := options.out) is not None:
        current_world().on_main_process(lambda: write_captions(out, images, captions, [source]))
    scores = score_captions(captions, pairs, clip_embeddings)
    return rows.described(scores, dataset.where(lambda sample: bool(sample.caption))) | {"lang": language}
