"""The choices that a user leaves open, and the options that this run would have no use for."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from diptych.data.dataset import Dataset, Sample
from diptych.data.text.language import is_unreadable
from diptych.errors import InputError
from diptych.methods.fusion import corruptions as c
from diptych.methods.fusion.base_models import BaseModels
from diptych.methods.fusion.config import USUAL_QUICK_LIST, USUAL_SHORTLIST, FusionOptions, Mix
from diptych.methods.fusion.dataset import FusionDataset
from diptych.methods.fusion.objectives import OBJECTIVES, objectives_of
from diptych.methods.fusion.streams import rows_for, token_counts
from diptych.models.encoder import Encoder
from diptych.models.runtime import Runtime

_ROWS_IN_A_BATCH = 32
_PAIRS_IN_A_BATCH = 16
_UNEVEN = 1.5  # the commonest class over the rarest
_ACTIVATION_FRACTION = 0.4  # of the memory


def choose_defaults(
    requested: FusionOptions, base: BaseModels, sources: Sequence[Dataset], runtime: Runtime
) -> FusionOptions:
    """Everything but the length, the batch, and how much is encoded."""
    samples = [sample for source in sources for sample in source.samples]
    backbone = base.backbone
    options = _with_regions(requested, base, samples)
    if base.encoder is not None and options.task in ("vqa", "classify", "match"):
        options = options.with_defaults(evidence=_has_evidence(options, base, samples))
    if options.task == "pretrain":
        options = _with_objectives(options, base, sources)
    elif options.task == "match":
        options = _with_negatives(options, base)
    elif options.task == "vqa":
        loss = backbone.earlier.answer_loss if backbone.earlier and backbone.earlier.task == "vqa" else "softmax"
        is_imported = "heads.answer.out.bias" in backbone.weights and not backbone.earlier
        options = options.with_defaults(
            answer_count=None if options.answers else 3129, answer_loss="sigmoid" if is_imported else loss
        )
    elif options.task == "classify":
        counts = Counter(sample.label for sample in samples).values()
        options = options.with_defaults(balance=max(counts) > _UNEVEN * min(counts) and len(counts) == 2)
    positions = len(backbone.weights.get("positions", ())) or options.max_tokens or 220
    if (options.max_tokens or 0) > positions:
        raise InputError(f"--max-tokens is at most {positions}, the positions that {base.name} has.")
    width = backbone.shape.width
    is_new = not backbone.weights
    learns_words = is_new or options.task == "pretrain" or any(sample.details.layout == "vcr" for sample in samples)
    usual_pooling = "first" if options.is_imported else "words"
    lr = min(1e-3, 0.1 / width) if is_new else min(2e-4, 0.04 / width)
    return options.with_defaults(
        max_tokens=backbone.earlier.words.rules.max_length if backbone.earlier else min(220, positions),
        pooling=backbone.earlier.pooling if backbone.earlier else usual_pooling,
        vocab_size=8000 if backbone.tokenizer is None else None,
        lr=float(f"{lr:.1g}"),
        head_lr_factor=None if is_new else 10.0,
        weight_decay=0.01,
        lock_words=runtime.device.type == "cpu" and not learns_words,
    )


def with_batches(
    options: FusionOptions, dataset: FusionDataset, width: int, depth: int, runtime: Runtime
) -> FusionOptions:
    """What depends on the rows' lengths."""
    all_rows = np.arange(len(dataset))
    names = [mix.name for mix in options.mixes] or [options.task or ""]
    lengths = [token_counts(name, dataset, rows_for(name, dataset, all_rows), options) for name in dict.fromkeys(names)]
    usual = max(counts.mean() for counts in lengths)
    longest = max(int(counts.max()) for counts in lengths)
    rows = max(2, min(len(dataset) // 4, _PAIRS_IN_A_BATCH if options.task == "match" else _ROWS_IN_A_BATCH))
    if options.batch_size is None and options.batch_tokens is None:
        if options.task == "match" or options.balance:
            options = options.replace(batch_size=rows)
        else:
            options = options.replace(batch_tokens=max(round(rows * usual), 3 * longest))
    row_bytes = 2 * usual * 120 * width * depth * (2 if options.adversarial else 1)
    return options.with_defaults(chunk_size=max(1, min(4096, int(_ACTIVATION_FRACTION * runtime.memory() / row_bytes))))


def default_epochs(options: FusionOptions, steps_per_epoch: int) -> float:
    return min(30.0, max(5.0, 300 / steps_per_epoch))


def _has_evidence(options: FusionOptions, base: BaseModels, samples: Sequence[Sample]) -> bool:
    if (earlier := base.backbone.earlier) is not None and earlier.task == options.task:
        return earlier.has_evidence
    probes = samples[:: 1 + len(samples) // 1000]
    encoder = base.encoder and base.encoder.encoder
    texts = [name for sample in probes for name, _ in sample.details.answers] or [sample.caption for sample in probes]
    return not (isinstance(encoder, Encoder) and is_unreadable(texts, encoder.tokenizer))


def _with_regions(options: FusionOptions, base: BaseModels, samples: Sequence[Sample]) -> FusionOptions:
    counted = base.detector is not None or options.regions
    options.require("there is no detector", counted, "confidence", "min_regions", "max_regions", "region_count")
    if base.encoder is None:
        return options
    has_boxes = any(sample.details.boxes for sample in samples)
    inherited = base.backbone.earlier and base.backbone.earlier.regions
    if options.given_boxes and not has_boxes:
        raise InputError("--given-boxes needs a column of boxes, and no row has any.")
    options = options.with_defaults(given_boxes=has_boxes)
    grid = 0 if options.given_boxes or base.detector else 3
    if inherited and inherited.source == "encoder" and (inherited.grid or not grid):
        grid = inherited.grid
    return options.with_defaults(grid=grid)


def _with_objectives(options: FusionOptions, base: BaseModels, sources: Sequence[Dataset]) -> FusionOptions:
    def has_rows(mix: Mix) -> bool:
        used = sources if mix.source is None else sources[mix.source - 1 : mix.source]
        return any(OBJECTIVES[mix.name].takes(sample.details) for source in used for sample in source.samples)

    has_classes = base.regions_like(options, sources[0].samples[0]).classes > 0
    if options.blind:
        usual = ["blind-mlm:2", "blind-tlm"]
    elif has_classes:
        usual = ["itm:2", "mlm:2", "mrfr", "mrc-kl", "tlm", "itkm", "mkm"]
    else:
        usual = ["itm:2", "mlm:2", "mrfr", "tlm", "itkm", "mkm"]
    options = options.replace(objective=options.objective or [text for text in usual if has_rows(Mix.parse(text))])
    for mix in options.mixes:
        objective = OBJECTIVES[mix.name]
        requested = f"--objective {mix.name}"
        if not has_rows(mix):
            raise InputError(f"{requested} needs rows with a {objective.needs} column, and has none.")
        if options.blind and objective.reads_regions:
            raise InputError(f"{requested} needs regions, which --blind leaves out.")
        if objective.has(c.mask_classes) and not has_classes:
            raise InputError(
                f"{requested} needs the regions' classes. Give --region-classes, a --detector, or stores with them."
            )
        if objective.has(c.name_classes, c.spread_classes) and base.class_names is None:
            raise InputError(f"{requested} needs the names of the regions' classes. Give them as --region-classes.")
    chosen = objectives_of(options)
    aligns = any("match" in objective.heads for objective in chosen)
    for steps, names in (
        ((c.mask_words, c.co_mask, c.mask_knowledge), ["word_mask"]),
        ((c.mask_regions, c.mask_classes, c.mask_or_replace_regions), ["region_mask"]),
        ((c.mask_or_replace_regions,), ["nce_negatives", "nce_temperature"]),
        ((c.mask_classes,), ["region_classes", "soft_labels"]),
        ((c.co_mask,), ["co_masking"]),
    ):
        options.require("no --objective uses it", any(objective.has(*steps) for objective in chosen), *names)
    options.require("no --objective mismatches rows", aligns, "mismatch_share", "ot_weight", "ot_matched_only")
    options.require("--ot-weight is 0", options.ot_weight, "ot_matched_only")
    is_aligned = any(sample.details.alignment for source in sources for sample in source.samples)
    options.require("no row has an alignment", is_aligned, "co_masking")
    co_masks = is_aligned and any(objective.has(c.co_mask) for objective in chosen)
    return options.with_defaults(co_masking="mix" if co_masks else None)


def _with_negatives(options: FusionOptions, base: BaseModels) -> FusionOptions:
    has_encoder = base.encoder is not None
    for name, value in (("hard_negatives", "encoder"), ("protocol", "rerank")):
        if getattr(options, name) == value and not has_encoder:
            raise InputError(f"--{name.replace('_', '-')} {value} needs images for an encoder, not stored regions.")
    options = options.with_defaults(
        rank_loss="softmax" if options.evidence else "margin",  # Evidence saturates sigmoids.
        hard_negatives="encoder" if has_encoder else "none",
        protocol="rerank" if has_encoder else "quick",
    )
    hard = options.hard_negatives
    if hard == "none" and not options.negatives:
        raise InputError("With --negatives 0 and no hard ones, a pair has nothing to be ranked against.")
    options.require("it belongs to --rank-loss margin", options.rank_loss == "margin", "margin")
    options.require("there are no --hard-negatives", hard != "none", "hard_count", "hard_from")
    options.require("it belongs to mined and online --hard-negatives", hard in ("mined", "online"), "hard_among")
    options.require("only encoder and mined --hard-negatives have one", hard in ("encoder", "mined"), "hard_pool")
    options.require("it belongs to --hard-negatives mined", hard == "mined", "mine_every")
    options.require("--protocol full ranks all", options.protocol != "full", "shortlist")
    options = options.with_defaults(
        hard_count={"encoder": 1, "mined": 1, "online": 3}.get(hard or ""),
        shortlist={"rerank": USUAL_SHORTLIST, "quick": USUAL_QUICK_LIST}.get(options.protocol or ""),
    )
    count = options.hard_count or 0
    options = options.with_defaults(hard_pool={"encoder": max(20, count), "mined": max(5, count)}.get(hard or ""))
    options = options.with_defaults(
        hard_among=max(32, options.hard_pool or count) if hard in ("mined", "online") else None
    )
    sizes = [size for size in (count, options.hard_pool, options.hard_among) if size]
    if sizes != sorted(sizes):
        raise InputError("--hard-count is at most --hard-pool, and both are at most --hard-among.")
    return options
