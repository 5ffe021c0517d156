"""The model that a run starts from: pretrained, a checkpoint, two towers paired, or new."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from diptych.data.media.images import ImageRef
from diptych.data.media.value_ranges import describe_range, fit_range, parse_range
from diptych.data.shards.counts import packed_range
from diptych.data.text.tokenizer import Tokenizer, train_tokenizer, trained_rules
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.randomness import seeded
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.errors import InputError
from diptych.files import digest
from diptych.methods.clip.config import SHAPE_OPTIONS, ClipOptions
from diptych.models.config import DEFAULT_MODEL, DualEncoderConfig
from diptych.models.dual_encoder import DualEncoder, hash_weights
from diptych.models.encoder import Pretrained
from diptych.models.importers.paired import pair_towers
from diptych.models.loading import Opener, load_pretrained, load_tokenizer
from diptych.models.presets import find_preset
from diptych.shared.contrastive.trainable import merge_adapters, prepare_for_training

BASE_INPUT = "the starting model"  # its name among a run's inputs
_DEFAULT_VOCAB_SIZE = 32_000
_PAIRED_EMBED_WIDTH = 512


def base_model(
    options: ClipOptions, captions: Sequence[str] | Tokenizer, open_model: Opener = load_pretrained
) -> Pretrained:
    """`captions` are what a new tokenizer is trained on, or the tokenizer that was trained on them."""
    with seeded(torch.device("cpu"), options.seed, "weights"):
        if options.arch is not None:
            return _from_scratch(options, options.arch, captions)
        if options.image_tower is not None and options.text_tower is not None:
            base = pair_towers(options.image_tower, options.text_tower, options.embed_width or _PAIRED_EMBED_WIDTH)
        else:
            base = open_model(options.from_ or DEFAULT_MODEL)
    tokenizer = base.tokenizer
    config = _with_image_rules(base.model.config, options)
    if options.max_tokens is not None:
        if options.max_tokens > config.text.positions:
            raise InputError(f"--max-tokens is at most {config.text.positions} for this model.")
        tokenizer = tokenizer.with_max_length(options.max_tokens)
        config = config.model_copy(update={"text": config.text.model_copy(update={"rules": tokenizer.rules})})
    return base if config == base.model.config else Pretrained(base.model.reconfigured(config), tokenizer)


def with_value_range(
    base: Pretrained, requested: ClipOptions, record: RunRecord | None, images: Sequence[ImageRef]
) -> tuple[Pretrained, str | None]:
    """With the option that repeats the choice. A model that has a range keeps it."""
    chosen = requested.value_range if record is None else record.resolved.get("value_range")
    if record is None and chosen is None and base.model.config.image.preprocess.value_range is None:
        fitted = fit_range(images) or packed_range(requested.data)
        chosen = describe_range(fitted) if fitted else None
    config = _with_image_rules(base.model.config, requested.replace(value_range=chosen))
    if config != base.model.config:
        base = Pretrained(base.model.reconfigured(config), base.tokenizer)
    return base, chosen


def unchanged_base(options: ClipOptions, open_model: Opener) -> Pretrained | None:
    """The pretrained model under its own rules, if the run replaces any. That is what training has to beat."""
    if options.has_new_heads or not (options.image_size or options.fit or options.max_tokens or options.value_range):
        return None
    return open_model(options.from_ or DEFAULT_MODEL)


def describe_base(options: ClipOptions) -> str:
    if options.arch is not None:
        return f"the {options.arch} preset, from scratch"
    if options.image_tower is not None:
        return f"{options.image_tower} paired with {options.text_tower}"
    return options.from_ or DEFAULT_MODEL


def fingerprint_base(base: Pretrained, options: ClipOptions) -> str:
    # Random weights are left out, so that a run from scratch resumes under another version of torch.
    weights = "" if options.arch is not None else hash_weights(base.model.state_dict())
    return digest(weights, repr(base.tokenizer.size), repr(base.tokenizer.encode(["A sample, 12 Wörter."]).ids))


def clip_at_checkpoint(run: RunFolder, record: RunRecord, step: int, open_model: Opener) -> Pretrained:
    """A checkpoint holds only what is trained, so the run's base model is built again from its recipe."""
    checkpoint = Checkpoints(run.path, keep=0).load(step)
    options = run.options(ClipOptions)
    trained_tokenizer = Tokenizer.load(run.tokenizer, trained_rules(3)) if options.trains_tokenizer else None
    base = base_model(options, trained_tokenizer or [], open_model)
    if fingerprint_base(base, options) != record.inputs[BASE_INPUT]:
        raise InputError(f"{describe_base(options)} has changed since {run.path} started from it.")
    prepare_for_training(base.model, options)
    checkpoint.copy_into(base.model)
    merge_adapters(base.model)
    base.model.set_label_scale(base.model()[0].item())
    base.model.eval()
    return base


def _from_scratch(options: ClipOptions, arch: str, captions: Sequence[str] | Tokenizer) -> Pretrained:
    changes = {name: getattr(options, name) for name in (*SHAPE_OPTIONS, "max_tokens")}
    preset = replace(find_preset(arch), **{name: value for name, value in changes.items() if value is not None})
    tokenizer: Tokenizer
    if options.tokenizer is not None:
        tokenizer = load_tokenizer(options.tokenizer, preset.max_tokens)
    elif isinstance(captions, Tokenizer):
        tokenizer = captions.with_max_length(preset.max_tokens)
    else:
        tokenizer = train_tokenizer(captions, options.vocab_size or _DEFAULT_VOCAB_SIZE, preset.max_tokens)
    config = _with_image_rules(preset.config(tokenizer), options)
    if options.text_pooling == "first" and config.text.transformer.causal:
        raise InputError("In this preset's causal text tower, the first token sees no word. Pool by last or mean.")
    image = config.image.model_copy(update={"pooling": options.image_pooling or config.image.pooling})
    text = config.text.model_copy(update={"pooling": options.text_pooling or config.text.pooling})
    config = config.model_copy(update={"image": image, "text": text, "loss": options.loss})
    return Pretrained(DualEncoder.from_scratch(config), tokenizer)


def _with_image_rules(config: DualEncoderConfig, options: ClipOptions) -> DualEncoderConfig:
    rules = config.image.preprocess
    patch = config.image.patch_size
    size = options.image_size or rules.size
    if size % patch and (size != rules.size or options.patch_size is not None):
        raise InputError(
            f"The image's side, {size}, is not a multiple of the patch size, {patch}. "
            f"Use --image-size {max(1, round(size / patch)) * patch}."
        )
    value_range = rules.value_range if options.value_range is None else parse_range(options.value_range)
    rules = rules.model_copy(update={"size": size, "fit": options.fit or rules.fit, "value_range": value_range})
    return config.model_copy(update={"image": config.image.model_copy(update={"preprocess": rules})})
