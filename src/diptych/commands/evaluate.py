"""`diptych eval`."""

import os
from dataclasses import asdict
from typing import Any, get_args

from torch.nn.functional import normalize

from diptych import console
from diptych.data.writers.captions import write_captions
from diptych.data.config import DataOptions
from diptych.data.text.corpus import Corpus
from diptych.data.text.corpus_files import CorpusFile
from diptych.data.dataset import Dataset, Skipped
from diptych.data.reading import describe_first_skipped, read_dataset
from diptych.data.splits.seen import Seen
from diptych.data.sources.names import Source, is_hub_dataset, name_of, split_cap
from diptych.data.writers.tables import check_target
from diptych.data.text.templates import resolve_templates
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.launching import launch, must_launch
from diptych.engine.processes import joined
from diptych.errors import InputError
from diptych.evaluation.captions import score_captions
from diptych.evaluation.distributed import DividedEmbedder
from diptych.evaluation.matching import score_matching
from diptych.evaluation.reranking import Protocol as RankingProtocol
from diptych.evaluation.retrieval import Protocol
from diptych.methods.caption.model import Captioner
from diptych.methods.fusion.model import Fusion
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.painter import import_diffusers
from diptych.methods.ground.scores import captioned, score_grounded, with_paintings
from diptych.methods.ground.base_models import open_target
from diptych.methods.ground.stories import score_stories
from diptych.models.decoding_options import DecodingOptions
from diptych.models.encoder import Encoder
from diptych.models.folder import CAPTIONER, DUAL_ENCODER, FUSION, GROUNDED
from diptych.models.readability import unreadable_language_warning
from diptych.distributed import current_team
from diptych.methods.caption.evaluation import captions_for, vectors_of
from diptych.methods.caption.scored_data import checked_language, language_among, seen_notes
from diptych.commands.config import EvalOptions
from diptych.methods.fusion.tables import FUSION_ONLY, score_fusion
from diptych.commands.loading import Model as Loaded
from diptych.commands.loading import Name, kind_of_model, open_loaded
from diptych.training.eval_rows import PartChooser

Model = Name | Loaded
GROUNDED_ONLY = ("stories", "painted", "paint_steps", "guidance")


def evaluate(model: Model, data: Source, **options: Any) -> dict[str, Any]:
    """Score a model of any kind on data that fits it. Returns what `diptych eval --json` prints."""
    settings = EvalOptions.parse(options)
    settings.require("it belongs to --part", settings.part not in (None, "all"), "holdout")
    if must_launch(settings):
        if isinstance(model, Loaded):
            raise InputError("A loaded model cannot be handed to other processes. Pass its folder.")
        name = name_of(data) if is_hub_dataset(data) else os.fspath(data)
        return launch(evaluate, settings, model=os.fspath(model), data=name)
    with joined(settings):
        models = [model.origin if isinstance(model, Loaded) else model, settings.rerank]
        chooser = PartChooser.of(list(filter(None, models)), data, settings)
        return _evaluate(model, data, chooser.settings, chooser) | chooser.result()


def _evaluate(model: Model, data: Source, settings: EvalOptions, chooser: PartChooser) -> dict[str, Any]:
    kind = kind_of_model(model)
    settings.require("it belongs to a grounded model", kind == GROUNDED, *GROUNDED_ONLY)
    if kind == GROUNDED:
        return _score_grounded(model, data, settings, chooser)
    writes, fuses = kind == CAPTIONER, kind == FUSION or settings.rerank is not None
    settings.require("it belongs to a caption model", writes, *DecodingOptions.model_fields, "clip_score", "out")
    settings.require("it belongs to a dual encoder", not writes, "templates", "protocol", "label_column", "class_names")
    settings.require("it belongs to a dual encoder", kind == DUAL_ENCODER, "rerank")
    settings.require("it belongs to a fusion model", fuses, *FUSION_ONLY)
    if fuses:
        return _score_fusion(model, data, settings, chooser)
    if settings.protocol in get_args(RankingProtocol):
        raise InputError(f"--protocol {settings.protocol} belongs to a fusion model.")
    settings.check_decoding()
    if settings.out is not None:
        check_target(settings.out)
    templates = settings.templates and resolve_templates(settings.templates)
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
    dataset = chooser.choose(whole, cap, has_texts=writes)
    skipped = {"skipped": [asdict(entry) for entry in whole.skipped]}
    if writes:
        captioner = open_loaded(Captioner, model, settings, dataset.pictures)
        return _score_captioner(captioner, dataset, source, settings, chooser.seen) | skipped
    encoder = open_loaded(Encoder, model, settings, dataset.pictures)
    if warning := unreadable_language_warning(dataset.captions, encoder.tokenizer):
        console.warn(warning)
    protocol: Protocol = "own-image" if settings.protocol == "own-image" else "any-match"
    templates = templates or encoder.model.templates
    return score_matching(DividedEmbedder(encoder), dataset, templates, protocol).values | skipped


def _score_fusion(model: Model, data: Source, settings: EvalOptions, chooser: PartChooser) -> dict[str, Any]:
    settings.require("a fusion model has no use for it", False, "templates")
    (source, cap), skipped = split_cap(data), list[Skipped]()
    encoder = None if settings.rerank is None else open_loaded(Encoder, model, settings, [])

    def choose(whole: Dataset) -> Dataset:
        skipped.extend(whole.skipped)
        return chooser.choose(whole, cap)

    scores = score_fusion(
        open_loaded(Fusion, settings.rerank or model, settings, []), encoder, source, choose, settings
    )
    return scores | {"skipped": list(map(asdict, skipped))}


def _score_grounded(model: Model, data: Source, settings: EvalOptions, chooser: PartChooser) -> dict[str, Any]:
    others = "templates", "protocol", "label_column", "class_names", "rerank", "clip_score", *FUSION_ONLY
    settings.require("a grounded model has no use for it", False, *others)
    settings.require("stories get no captions", settings.stories is None, *DecodingOptions.model_fields, "out")
    settings.require("stories are scored whole", settings.stories is None or settings.part == "all", "part")
    if settings.out is not None:
        check_target(settings.out)
    source, cap = split_cap(data)
    if cap is not None and settings.stories is not None:
        raise InputError("A number of pictures would cut the stories apart. Give a shorter table.")
    whole = read_dataset(source, settings.with_defaults(group=settings.stories))
    if settings.stories is not None and whole.skipped:
        cause = describe_first_skipped(whole.skipped)
        raise InputError(f"A story that lacks a row would be scored against the wrong picture. {cause}")
    pairs = captioned(chooser.choose(whole, cap, keeps_groups=settings.stories is not None))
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


def _score_captioner(
    model: Captioner, dataset: Dataset, source: Source, settings: EvalOptions, seen: Seen
) -> dict[str, Any]:
    model.rules(settings)
    about = name_of(source), dataset.captions
    language = checked_language(settings.lang, *about) if settings.lang else language_among(model.languages, *about)
    pairs = Corpus.of_pairs(dataset, language)
    for note in seen_notes(pairs, seen.trained):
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
