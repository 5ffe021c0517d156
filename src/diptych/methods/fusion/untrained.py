"""The untrained network of a run: its shape, what it inherits, and what starts anew."""

from collections.abc import Sequence

import numpy as np
import torch

from diptych.data.dataset import Dataset, Sample
from diptych.data.questions.graphs import read_graph
from diptych.data.text.tokenizer import Tokenizer, train_tokenizer
from diptych.errors import InputError
from diptych.evaluation.answers import answer_totals
from diptych.methods.fusion.backbones import Backbone
from diptych.methods.fusion.base_models import BaseModels
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.evidence import pair_maps
from diptych.methods.fusion.folder import FusionParts, network_with
from diptych.methods.fusion.network import random_weights
from diptych.methods.fusion.objectives import objectives_of
from diptych.methods.fusion.regions import RegionSource, distinct_views
from diptych.methods.fusion.shape import REFERENCES, FusionConfig, RegionConfig, WordConfig
from diptych.methods.fusion.vocabulary import written_words
from diptych.models.dual_encoder import Weights

_IMAGES_FOR_THE_MEAN = 500
_PAIRS_FOR_THE_MAPS = 20_000
PROMPT = "a photo of a {}."  # for the name of an answer or of a class
_MOST_LABELS = 100_000
_GROWING = ("words", "positions", "types", "heads.words.bias")
_OF_THE_FEATURES = (
    "regions.features.",
    "regions.mask",
    "regions.mean",
    "regions.deviation",
    "heads.features.",
    "text_evidence.",
    "pair_evidence.",
)


def untrained(
    base: BaseModels,
    options: FusionOptions,
    train: Dataset,
    regions: RegionConfig,
    answers: Sequence[str],
    source: RegionSource,
) -> FusionParts:
    """New weights are drawn from torch's generator."""
    backbone = base.backbone
    samples = train.samples
    tokenizer = backbone.tokenizer or train_tokenizer(written_words(samples), options.vocab_size or 0, 3)
    tokenizer = tokenizer.with_max_length(options.max_tokens or 0)
    graph = next((sample.details.graph for sample in samples if sample.details.graph), None)
    earlier_node_width = backbone.earlier.node_width if backbone.earlier else 0
    node_width = read_graph(graph).nodes.shape[1] if graph else earlier_node_width
    heads = [head for objective in objectives_of(options) for head in objective.heads if head != "nodes" or node_width]
    if options.task == "pretrain" and "heads.match.out.bias" in backbone.weights:
        heads.append("match")
    config = FusionConfig(
        task=options.task or "pretrain",
        transformer=backbone.shape,
        words=_words(backbone, tokenizer, refers=any(sample.details.layout == "vcr" for sample in samples)),
        regions=regions,
        heads=tuple(dict.fromkeys(heads)),
        answers=tuple(answers),
        answer_loss=options.answer_loss or "softmax",
        node_width=node_width,
        pooling=options.pooling or "first",
        has_evidence=bool(options.evidence),
        protocol=options.protocol,
        shortlist=options.shortlist,
    )
    weights = _new_weights(config, backbone, samples, options)
    inherited = _inherited(backbone, config, weights, is_memes=samples[0].details.layout == "memes")
    if has_unnamed_answers(base):
        inherited = {name: tensor for name, tensor in inherited.items() if not name.startswith("heads.answer.out")}
    if "regions.mean" not in inherited and regions.source != "none":
        weights |= _feature_moments(source, samples)
    if config.compares_texts and "text_evidence.mean" not in inherited:
        weights |= _text_moments(source, samples)
    elif config.has_evidence and not config.compares_texts and base.encoder is not None:
        names = source.meanings([PROMPT.format(answer) for answer in answers])
        inherited["answer_evidence.names"] = base.encoder.scale * torch.from_numpy(names)
    if "pair_evidence.maps" in weights.keys() - inherited.keys():
        weights |= _pair_evidence(source, samples)
    new = tuple(name for name in weights if name not in inherited)
    return FusionParts(network_with(config.model_copy(update={"new_weights": new}), weights | inherited), tokenizer)


def answers_of(base: BaseModels, options: FusionOptions, train: Dataset) -> list[str]:
    """An earlier model's answers keep their places."""
    if options.task not in ("vqa", "classify"):
        return []
    totals = answer_totals(train.samples)
    earlier = base.backbone.earlier
    in_data = [name for name, _ in totals.most_common(options.answer_count)]
    if options.task == "classify":
        in_data = [name for name in train.classes if name in totals]
    known = earlier.answers if earlier and earlier.task == options.task else ()
    is_another_job = options.task == "classify" and not set(known) & set(in_data)
    answers = base.answers or list(dict.fromkeys([*(() if is_another_job else known), *in_data]))
    noun = "answer" if options.task == "vqa" else "label"
    if not 2 <= len(answers) <= max(_MOST_LABELS, options.answer_count or 0, len(base.answers or ())):
        raise InputError(
            f"It takes from 2 to {_MOST_LABELS:,} different {noun}s, and {train.name} has {len(answers):,}."
        )
    if not totals.keys() & set(answers):
        raise InputError(f"None of the answers in {train.name} is listed in {options.answers}.")
    return answers


def has_unnamed_answers(base: BaseModels) -> bool:
    """An imported head's rows mean nothing without the list that it was trained with."""
    bias = base.backbone.weights.get("heads.answer.out.bias")
    return bias is not None and not base.backbone.earlier and len(bias) != len(base.answers or ())


def keeps_features(backbone: Backbone, regions: RegionConfig) -> bool:
    """Whether the backbone has learned to read these very features."""
    if "regions.mean" not in backbone.weights or len(backbone.weights["regions.mean"]) != regions.width:
        return False
    trained_on = backbone.earlier.regions if backbone.earlier else RegionConfig(source="stored", width=regions.width)
    return (trained_on.source, trained_on.encoder_fingerprint) == (regions.source, regions.encoder_fingerprint)


def _words(backbone: Backbone, tokenizer: Tokenizer, refers: bool) -> WordConfig:
    """After the tokenizer's own tokens come a mask, if it has none, and the references to boxes."""
    mask_id = tokenizer.id_of("[MASK]", "<mask>")
    rows = len(backbone.weights.get("words", ()))
    known = tokenizer.size + 1 if mask_id is None else tokenizer.size
    had_references = backbone.earlier.words.first_reference < rows if backbone.earlier else rows == known + REFERENCES
    size = max(rows, known + REFERENCES if refers else known)
    return WordConfig(
        rules=tokenizer.rules,
        size=size,
        mask_id=tokenizer.size if mask_id is None else mask_id,
        first_reference=known if refers or had_references else size,
        positions=max(len(backbone.weights.get("positions", ())), tokenizer.rules.max_length),
        norm_eps=backbone.norm_eps,
    )


def _new_weights(
    config: FusionConfig, backbone: Backbone, samples: Sequence[Sample], options: FusionOptions
) -> Weights:
    weights = random_weights(config)
    for part in ("weight", "bias") if backbone.weights else ():
        # Pretrained layers expect tokens of the size that their words have.
        for name in weights.keys() & {f"regions.norm.{part}", f"graphs.norm.{part}"}:
            weights[name] = backbone.weights[f"input_norm.{part}"].clone()
    for name in weights.keys() & {"heads.match.out.weight", "heads.choice.out.weight"}:
        weights[name][0] = -weights[name][1]  # They stay opposite, so the second logit alone ranks as the odds do.
    if config.answers and not options.balance:
        totals = answer_totals(samples)
        chances = (torch.tensor([float(totals[name]) for name in config.answers]) + 0.5) / (len(samples) + 1)
        name = "heads.answer.out.bias" if config.task == "vqa" else "heads.label.out.bias"
        weights[name] = chances.logit() if config.answer_loss == "sigmoid" else chances.log()
    return weights


def _inherited(backbone: Backbone, config: FusionConfig, new: Weights, is_memes: bool) -> Weights:
    offered = dict(backbone.weights)
    if not keeps_features(backbone, config.regions):
        offered = {name: tensor for name, tensor in offered.items() if not name.startswith(_OF_THE_FEATURES)}
    for part in ("weight", "bias"):
        for name in (f"heads.answer.out.{part}", f"heads.label.out.{part}") if backbone.earlier else ():
            places = {
                answer: place for place, answer in enumerate(backbone.earlier.answers if backbone.earlier else ())
            }
            rows = [(row, places[answer]) for row, answer in enumerate(config.answers) if answer in places]
            if (old := offered.pop(name, None)) is not None and name in new and rows:
                offered[name] = new[name].index_copy(0, torch.tensor(rows)[:, 0], old[torch.tensor(rows)[:, 1]])
        if (match := offered.get(f"heads.match.out.{part}")) is not None:
            offered.setdefault(f"heads.rank.out.{part}", match[1:])
            # As in the challenge's winning entry, a hateful meme starts as a mismatch.
            offered.setdefault(f"heads.label.out.{part}", match.flip(0) if is_memes else match)
    for name in offered.keys() & new.keys() & set(_GROWING):
        rest = offered[name][:1].expand_as(new[name]) if name == "types" else new[name]
        offered[name] = torch.cat([offered[name], rest[len(offered[name]) :]])[: len(rest)]
    return {name: tensor.clone() for name, tensor in offered.items() if name in new and tensor.shape == new[name].shape}


def _feature_moments(source: RegionSource, samples: Sequence[Sample]) -> Weights:
    views = distinct_views(samples)
    sampled = source.of(views[:: 1 + len(views) // _IMAGES_FOR_THE_MEAN])
    features = torch.from_numpy(np.concatenate([regions.features for regions in sampled if regions is not None]))
    deviation = features.std(0, correction=0)
    # A feature that is nearly constant here may not be so in another image.
    return {
        "regions.mean": features.mean(0),
        "regions.deviation": deviation.clamp(min=float(deviation.mean()) / 4 or 1.0),
    }


def _text_moments(source: RegionSource, samples: Sequence[Sample]) -> Weights:
    rows = samples[:: 1 + len(samples) // (4 * _IMAGES_FOR_THE_MEAN)]
    texts = torch.from_numpy(source.meanings([row.caption for row in rows]))
    images = torch.from_numpy(np.array([regions.features[0] for regions in source.shared(rows) if regions]))
    cosines = (texts * images).sum(1)
    deviation = texts.std(0, correction=0)
    return {
        "text_evidence.mean": texts.mean(0),
        "text_evidence.deviation": deviation.clamp(min=max(float(deviation.mean()) / 4, 1e-3)),
        "text_evidence.cosines": torch.stack([cosines.mean(), cosines.std(correction=0).clamp(min=1e-3)]),
    }


def _pair_evidence(source: RegionSource, samples: Sequence[Sample]) -> Weights:
    rows = samples[:: 1 + len(samples) // _PAIRS_FOR_THE_MAPS]
    blocks = (source.shared(rows[start : start + 512]) for start in range(0, len(rows), 512))
    images = np.array([regions.features[0].copy() for block in blocks for regions in block if regions])
    sides = torch.from_numpy(np.stack([source.meanings([row.caption for row in rows]), images]))
    means, maps = pair_maps(sides, len(distinct_views(rows)))
    return {"pair_evidence.means": means, "pair_evidence.maps": maps}
