"""What a fusion run has to say about itself."""

from collections.abc import Sequence
from itertools import product

from diptych import console
from diptych.data.text.language import is_unreadable
from diptych.evaluation.answers import count_unseen
from diptych.methods.fusion.base_models import BaseModels
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.dataset import FusionDataset
from diptych.methods.fusion.objectives import OBJECTIVES
from diptych.methods.fusion.shape import FusionConfig, RegionConfig
from diptych.methods.fusion.task import FusionTask
from diptych.methods.fusion.untrained import has_unnamed_answers, keeps_features
from diptych.models.dual_encoder import count_parameters
from diptych.models.encoder import Encoder
from diptych.models.hub import unpinned
from diptych.training.card import ModelCard
from diptych.training.splits import DatasetSplits
from diptych.training.summary import describe_length, describe_machine, describe_optimiser, describe_splits

_PIPELINES = {"vqa": "visual-question-answering", "choice": "visual-question-answering"}


def data_plan(options: FusionOptions, base: BaseModels, splits: DatasetSplits, regions: RegionConfig) -> dict[str, str]:
    """What is known before the encoder runs."""
    return {"Start": base.name, "Regions": _describe_regions(regions)} | describe_splits(splits, options.weight)


def training_plan(task: FusionTask) -> dict[str, str]:
    options = task.options
    config = task.network.config
    shape = config.transformer
    model = f"{len(shape.layers)}×{shape.width}, {count_parameters(task.network):,} parameters"
    if config.has_evidence:
        model += "; with the encoder's evidence"
    if options.lock_words:
        model += "; the token embeddings are locked"
    objective = _describe_objective(options, config)
    if options.adversarial:
        objective += f"; adversarial on {options.adversarial}, in {options.adv_steps} passes"
    optimiser = describe_optimiser(options)
    faster = "heads and new weights" if options.head_lr_for == "all" else "new weights"
    if options.head_lr_factor not in (None, 1) and (config.new_weights or options.head_lr_for == "all"):
        optimiser += f"; {faster} at {options.head_lr_factor:g} times that rate"
    if options.pretrained_schedule or options.pretrained_warmup_steps is not None:
        warmup = options.warmup_steps if options.pretrained_warmup_steps is None else options.pretrained_warmup_steps
        schedule = options.pretrained_schedule or options.schedule
        optimiser += f"; pretrained weights with {warmup} warm-up steps and the {schedule} schedule"
    return {
        "Model": model,
        "Objective": objective,
        "Length": describe_length(options, task.order),
        "Optimiser": optimiser,
        "Machine": describe_machine(options, task.runtime),
    }


def base_warnings(options: FusionOptions, base: BaseModels, splits: DatasetSplits, regions: RegionConfig) -> list[str]:
    backbone = base.backbone
    warnings = list(backbone.warnings)
    probes = splits.train.samples[:: 1 + len(splits.train.samples) // 1000]
    texts = [sample.caption for sample in probes if not sample.details.text]
    if backbone.tokenizer is not None and backbone.weights and is_unreadable(texts, backbone.tokenizer):
        warnings.append(
            f"{base.name} does not seem to read the texts' language. Start from a multilingual model, such as "
            "--bert sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
        )
    encoder = base.encoder and base.encoder.encoder
    reads_texts = options.hard_negatives == "encoder" or options.protocol == "rerank"
    if reads_texts and isinstance(encoder, Encoder) and is_unreadable(texts, encoder.tokenizer):
        warnings.append(
            "The encoder does not seem to read the texts' language. Use --protocol quick and other --hard-negatives."
        )
    if options.task == "vqa" and has_unnamed_answers(base):
        count = len(backbone.weights["heads.answer.out.bias"])
        warnings.append(f"The last layer starts anew. To keep it, list its {count:,} answers in order, as --answers.")
    for mix, part in product(options.mixes, splits.scored):
        if not any(OBJECTIVES[mix.name].takes(sample.details) for sample in part.samples):
            warnings.append(f"{part.name} has no {OBJECTIVES[mix.name].needs}, so {mix.name} is not scored on it.")
    was_blind = backbone.earlier and backbone.earlier.regions.source == "none"
    had_regions = "regions.mean" in backbone.weights and not was_blind
    if had_regions and not options.blind and not keeps_features(backbone, regions):
        warnings.append(f"{base.name} was trained on other region features, so the layer that reads them starts anew.")
    return warnings


def row_notes(splits: DatasetSplits, dataset: FusionDataset, answers: Sequence[str]) -> list[str]:
    notes = []
    limit = dataset.vocabulary.config.rules.max_length
    if cut := sum(map(dataset.vocabulary.is_cut, dataset.examples)):
        notes.append(
            f"The texts of {console.counted(cut, 'training row')} had to be cut to {limit} tokens (--max-tokens)."
        )
    for part in (splits.train, *splits.scored) if answers else ():
        if unseen := count_unseen(part.samples, answers):
            fate = "teach no answer" if part is splits.train else "count as wrong"
            notes.append(
                f"{unseen:,} of the {len(part.samples):,} rows of {part.name} have no answer "
                f"that the model can give. They {fate}."
            )
    return notes


def describe_weight(weight: float, options: FusionOptions, on: str) -> str:
    if not weight:
        return f"Reranking won nothing on {on}, so its weight is 0 and the encoder's order stands."
    return f"The encoder's top {options.shortlist} are ranked by cosine + {weight:g} × logit. That was fitted on {on}."


def fusion_card(config: FusionConfig) -> ModelCard:
    call = {
        "vqa": 'ask("image.jpg", "a question")',
        "choice": 'ask("image.jpg", "a question", choices=["one", "another"])',
        "classify": 'ask("image.jpg", "its text")',
    }.get(config.task, 'match(["image.jpg"], ["a caption", "another"])')
    usage = f"""A frozen encoder or detector is copied into this folder, or named with its revision in `diptych.json`.
The licences of the starting models and of the data apply to it. The method is UNITER (Chen et al., 2020).

```python
import diptych

diptych.load("path/to/this/folder").{call}
```"""
    paths = list(filter(None, (config.regions.encoder, config.regions.detector)))
    return ModelCard("A fusion model", _PIPELINES.get(config.task, "feature-extraction"), usage, paths)


def _describe_regions(regions: RegionConfig) -> str:
    rule = regions.rule
    count = str(rule.fixed or f"{rule.fewest} to {rule.most}")
    if regions.source != "encoder":
        return "none" if regions.source == "none" else f"precomputed, {count} of width {regions.width:,}"
    parts = ["the whole image"]
    if regions.grid:
        parts.append(f"a {regions.grid}×{regions.grid} grid")
    if regions.given_boxes:
        parts.append("the rows' boxes")
    if regions.has_detector:
        parts.append(f"{count} boxes of {unpinned(regions.detector)}")
    return f"{', '.join(parts)}, from {unpinned(regions.encoder)}"


def _describe_objective(options: FusionOptions, config: FusionConfig) -> str:
    if options.task == "match":
        hard = f", and {options.hard_count} hard ({options.hard_negatives})" if options.hard_negatives != "none" else ""
        return f"matching, {options.rank_loss} loss; negatives of each kind: {options.negatives} random{hard}"
    balance = ", drawn equally often" if options.balance else ""
    return {
        "pretrain": ", ".join(options.objective),
        "vqa": f"one of {len(config.answers):,} answers, {config.answer_loss} loss",
        "choice": "multiple choice",
        "classify": f"one of {len(config.answers):,} labels{balance}",
    }[config.task]
