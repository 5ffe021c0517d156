"""`diptych eval`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from torch.nn.functional import normalize

from diptych import console
from diptych.data.caption_files import write_captions
from diptych.data.config import DataOptions
from diptych.data.corpus import Corpus
from diptych.data.corpus_files import CorpusFile
from diptych.data.dataset import Dataset, Skipped, union
from diptych.data.language import unreadable_language_warning
from diptych.data.reading import describe_first_skipped, read_dataset
from diptych.data.sources import Source, is_hub_dataset, name_of, split_cap
from diptych.data.split import own_part
from diptych.data.table_files import check_target
from diptych.data.templates import resolve_templates
from diptych.engine.checkpoints import step_of
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.launching import launch, must_launch
from diptych.engine.processes import joined
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.errors import InputError
from diptych.evaluation.captions import score_captions
from diptych.evaluation.dividing import DividedEmbedder
from diptych.evaluation.matching import score_matching
from diptych.evaluation.reranking import Protocol as RankingProtocol
from diptych.evaluation.retrieval import Protocol
from diptych.files import digest
from diptych.methods.caption.captioner import Captioner
from diptych.methods.fusion.model import Fusion
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.painter import import_diffusers
from diptych.methods.ground.scoring import captioned, score_grounded, with_paintings
from diptych.methods.ground.start import open_target
from diptych.methods.ground.stories import score_stories
from diptych.models.decoding_options import DecodingOptions
from diptych.models.encoder import Encoder
from diptych.models.folder import CAPTIONER, DUAL_ENCODER, FUSION, GROUNDED
from diptych.team import current_team
from diptych.workflows.caption_proof import captions_for, vectors_of
from diptych.workflows.caption_scored import checked_language, language_among, seen_notes
from diptych.workflows.caption_sets import LANGUAGES
from diptych.workflows.config import EvalOptions
from diptych.workflows.fusion_use import FUSION_ONLY, score_fusion
from diptych.workflows.loading import Model as Loaded
from diptych.workflows.loading import Name, kind_of_model, open_loaded
from diptych.workflows.sets import divide

Model = Name | Loaded
GROUNDED_ONLY = ("stories", "painted", "paint_steps", "guidance")


def evaluate(model: Model, data: Source, **options: Any) -> dict[str, Any]:
    """Score a model of any kind on data that fits it. Returns what `diptych eval --json` prints."""
    settings = EvalOptions.parse(options)
    settings.require("it belongs to --part", settings.part not in (None, "all"), "holdout", "group")
    if must_launch(settings):
        if isinstance(model, Loaded):
            raise InputError("A loaded model cannot be handed to other processes. Pass its folder.")
        name = name_of(data) if is_hub_dataset(data) else os.fspath(data)
        return launch(evaluate, settings, model=os.fspath(model), data=name)
    with joined(settings):
        return _evaluate(model, data, settings)


def _evaluate(model: Model, data: Source, settings: EvalOptions) -> dict[str, Any]:
    record = _record_of(model) if settings.part not in (None, "all") else None
    if record is not None:
        settings = settings.with_defaults(holdout=record.resolved["holdout"], group=record.resolved["group"])
    kind = kind_of_model(model)
    settings.require("it belongs to a grounded model", kind == GROUNDED, *GROUNDED_ONLY)
    if kind == GROUNDED:
        return _score_grounded(model, data, settings, record)
    writes, fuses = kind == CAPTIONER, kind == FUSION or settings.rerank is not None
    settings.require("it belongs to a caption model", writes, *DecodingOptions.model_fields, "clip_score", "out")
    settings.require("it belongs to a dual encoder", not writes, "templates", "protocol", "label_column", "class_names")
    settings.require("it belongs to a dual encoder", kind == DUAL_ENCODER, "rerank")
    settings.require("it belongs to a fusion model", fuses, *FUSION_ONLY)
    if fuses:
        return _score_fusion(model, data, settings, record)
    if settings.protocol in get_args(RankingProtocol):
        raise InputError(f"--protocol {settings.protocol} belongs to a fusion model.")
    settings.check_decoding()
    if settings.out is not None:
        check_target(settings.out)
    templates = resolve_templates(settings.templates)
    source, cap = split_cap(data)
    reading: DataOptions = settings
    if writes:
        file = CorpusFile(source, settings, list(filter(None, [settings.lang])), secondary=False)
        settings = settings.with_defaults(
            lang=next(iter(file.chosen_columns(list(filter(None, [settings.lang])))), None)
        )
        reading = file.options_for(settings.lang)
    whole = read_dataset(source, reading, streams=not writes and settings.part not in (None, "all"))
    settings.require(f"{whole.name} has no captions", whole.has_captions, "protocol")
    settings.require(f"{whole.name} has no labels", whole.classes, "templates", "class_names")
    dataset = _part(whole, settings, record).capped(cap)
    skipped = {"skipped": [asdict(entry) for entry in whole.skipped]}
    if writes:
        return (
            _score_captioner(open_loaded(Captioner, model, settings, dataset.pictures), dataset, source, settings)
            | skipped
        )
    encoder = open_loaded(Encoder, model, settings, dataset.pictures)
    if warning := unreadable_language_warning(dataset.captions, encoder.tokenizer):
        console.warn(warning)
    protocol: Protocol = "own-image" if settings.protocol == "own-image" else "any-match"
    return score_matching(DividedEmbedder(encoder), dataset, templates, protocol).values | skipped


def _score_fusion(model: Model, data: Source, settings: EvalOptions, record: RunRecord | None) -> dict[str, Any]:
    settings.require("a fusion model has no use for it", False, "templates")
    (source, cap), skipped = split_cap(data), list[Skipped]()
    encoder = None if settings.rerank is None else open_loaded(Encoder, model, settings, [])

    def choose(whole: Dataset) -> Dataset:
        skipped.extend(whole.skipped)
        return _part(whole, settings, record).capped(cap)

    scores = score_fusion(
        open_loaded(Fusion, settings.rerank or model, settings, []), encoder, source, choose, settings
    )
    return scores | {"skipped": list(map(asdict, skipped))}


def _score_grounded(model: Model, data: Source, settings: EvalOptions, record: RunRecord | None) -> dict[str, Any]:
    others = "templates", "protocol", "label_column", "class_names", "rerank", "clip_score", *FUSION_ONLY
    settings.require("a grounded model has no use for it", False, *others)
    settings.require("stories get no captions", settings.stories is None, *DecodingOptions.model_fields, "out", "part")
    if settings.out is not None:
        check_target(settings.out)
    source, cap = split_cap(data)
    if cap is not None and settings.stories is not None:
        raise InputError("A number of pictures would cut the stories apart. Give a shorter table.")
    whole = read_dataset(source, settings.with_defaults(group=settings.stories))
    if settings.stories is not None and whole.skipped:
        cause = describe_first_skipped(whole.skipped)
        raise InputError(f"A story that lacks a row would be scored against the wrong picture. {cause}")
    pairs = captioned(_part(whole, settings, record).capped(cap))
    grounded = open_loaded(Grounded, model, settings, pairs.pictures)
    settings.require("the model has no painter", grounded.painter, "painted", "paint_steps", "guidance")
    settings.require("it belongs to --painted", settings.painted, "paint_steps", "guidance")
    if settings.painted:
        import_diffusers()  # A missing package should not wait for the other scores.
    painted, skipped = settings.painted, {"skipped": [asdict(entry) for entry in whole.skipped]}
    if settings.stories is not None:
        return score_stories(grounded, pairs, painted, settings).values | skipped
    grounded.rules(settings)
    names = {role: str(name) for role, name in grounded.network.config.frozen.items()}
    scores = score_grounded(grounded, pairs, open_target(names, grounded.runtime, FeatureCache()), settings)
    if (out := settings.out) is not None:
        texts = [one.text for one in scores.captions]
        current_team().leader_does(lambda: write_captions(out, pairs.pictures, texts, [source]))
    return with_paintings(scores, grounded, pairs, painted, settings).values | skipped


def _score_captioner(model: Captioner, dataset: Dataset, source: Source, settings: EvalOptions) -> dict[str, Any]:
    model.rules(settings)
    about = name_of(source), dataset.captions
    language = checked_language(settings.lang, *about) if settings.lang else language_among(model.languages, *about)
    pairs = Corpus.of_pairs(dataset, language)
    for note in seen_notes(pairs, model.seen_texts, "the model"):
        console.warn(note)
    pictures: list[Any] = list(pairs.inputs.values())
    vectors = vectors_of(pictures, model.encoder, model.frames)
    captions, both = captions_for(model, pairs, vectors, settings), None
    if settings.clip_score and model.can_read(captions):
        texts = vectors_of(captions, model.encoder, 1)[:, 0]
        both = normalize(vectors.mean(1), dim=1).numpy(), texts.numpy()
    elif settings.clip_score:
        console.note(f"There is no CLIPScore, since the encoder does not read '{language}'.")
    if (out := settings.out) is not None:
        current_team().leader_does(lambda: write_captions(out, pictures, captions, [source]))
    return score_captions(captions, pairs, both).values | {"lang": language}


def _record_of(model: Model) -> RunRecord | None:
    if isinstance(model, Loaded):
        return None
    folder = Path(model)
    run = folder.parent if folder.name == "model" else folder if step_of(folder) is None else folder.parent.parent
    return RunFolder(run).record()


def _part(dataset: Dataset, settings: EvalOptions, record: RunRecord | None) -> Dataset:
    if settings.part is None and dataset.splits:
        dataset = own_part(dataset, "test", "val")
        console.note(f"Scoring {dataset.name}. --part chooses another.")
    if settings.part is None or settings.part == "all":
        return dataset
    if settings.part in dataset.splits - {"train"}:
        return own_part(dataset, settings.part)
    division = divide([dataset], settings.holdout)
    train = division.sources[0]
    part = {"train": train, "val": division.val, "test": division.test or division.val}[settings.part]
    if part is None:
        raise InputError(f"{dataset.name} has no held-out part: it is too small, or --holdout was 0. Leave --part out.")
    languages = json.loads(record.inputs.get(LANGUAGES, "[]")) if record else []
    prints = [part.fingerprint, *(Corpus.of_pairs(part, language).fingerprint for language in languages)]
    if record is not None and not {*prints, *map(digest, prints)} & set(record.inputs.values()):
        console.warn(f"This is not the {settings.part} part that the run used, so it may have been trained on.")
    if part.stream is not None:
        console.note(f"Scoring the first {len(part.samples):,} training rows only.")
    return union([part])
