"""The choices that a user leaves open, made from the corpus, the starting point and the machine."""

from diptych.data.text.corpus import Corpus
from diptych.errors import InputError
from diptych.methods.caption.base_models import BaseModels
from diptych.methods.caption.config import FOR_TEXT, ROWS_FOR_MUON, CaptionOptions
from diptych.methods.caption.shape import PRESETS
from diptych.models.runtime import Runtime

_ROWS_FOR_PRESET = {"base": 300_000, "medium": 60_000, "small": 0}  # on a GPU
_TOKENS_FOR_EACH_LANGUAGE = {"cpu": 4000, "mps": 4000, "cuda": 8000}
# From text alone. They were chosen on the `small` decoder.
_MUON = {"optimizer": "muon", "batch_size": 192, "lr": 5e-3}
_MUON_EPOCHS = 3.0
_FEWEST_MUON_STEPS = 140
_ACTIVATION_FRACTION = 0.4  # of the memory


def choose_defaults(requested: CaptionOptions, base: BaseModels, corpus: Corpus, runtime: Runtime) -> CaptionOptions:
    """Everything but the length, and how much is encoded."""
    options = _with_gap(requested, base, corpus.has_images)
    kind = runtime.device.type
    rows = len(corpus.examples)
    if corpus.has_images:
        options.require("the run trains on images", False, *FOR_TEXT)
    else:
        options.require("the run trains on text", False, "image_share")
    if base.earlier is None:
        options = _with_new_model(options, corpus, kind)
    earlier = base.earlier.decoder.config if base.earlier else None
    if not corpus.has_images:
        retrieves = earlier.space.mentions if earlier else options.concepts_by == "retrieval"
        options = options.with_defaults(noise=0.0 if retrieves and options.gap == "projection" else 1.5, neighbours=5)
    if earlier and options.frames_as == "memory" and not earlier.transformer.cross_attention:
        raise InputError("--frames-as memory needs cross-attention, which the model of --from lacks.")
    shape = None
    if earlier:
        shape = earlier.transformer
    elif base.bert:
        shape = base.bert.shape
    depth, width = (len(shape.layers), shape.width) if shape else PRESETS[options.arch or ""]
    lr = min(3e-3, 0.4 / width * (3 / max(options.depth or depth, 3)) ** 0.5)
    if base.bert:
        lr = 1e-4
    elif earlier:
        lr /= 8
    vocabulary = base.tokenizer.size if base.tokenizer else options.vocab_size or 0
    row_bytes = 64 * (120 * width * (options.depth or depth) + 16 * vocabulary)
    if _suits_muon(options, corpus):
        options = options.with_defaults(**_MUON)
    return options.with_defaults(
        optimizer="adamw",
        frames_as=earlier.frames_as if earlier else "mean",
        batch_size=max(2, min(rows // 4, 256 if kind == "cuda" and rows > 100_000 else 64)),
        lr=float(f"{lr:.2g}"),
        head_lr_factor=10.0 if base.bert else None,
        weight_decay=0.1,
        dropout=0.1 if width > PRESETS["small"][1] or corpus.has_images else 0.0,
        chunk_size=max(1, min(4096, int(_ACTIVATION_FRACTION * runtime.memory() / row_bytes))),
    )


def default_epochs(options: CaptionOptions, corpus: Corpus, steps_per_epoch: int) -> float:
    """Usually the paper's ten, unless that is too few steps to learn a language in."""
    if options.from_:
        return 3.0
    epochs, fewest_steps = (_MUON_EPOCHS, _FEWEST_MUON_STEPS) if _suits_muon(options, corpus) else (10.0, 600)
    return min(100.0, max(epochs, fewest_steps / steps_per_epoch))


def _suits_muon(options: CaptionOptions, corpus: Corpus) -> bool:
    """A batch size or a learning rate that is given without an optimiser is taken to be AdamW's."""
    is_open = options.optimizer is None and options.batch_size is None and options.lr is None
    is_small = options.arch == "small" and options.depth is None
    rows = min(len(corpus.examples), options.max_encoded or ROWS_FOR_MUON)
    has_enough_text = not corpus.has_images and len(corpus.languages) == 1 and rows >= ROWS_FOR_MUON
    return (is_open or options.optimizer == "muon") and is_small and has_enough_text


def _with_new_model(options: CaptionOptions, corpus: Corpus, kind: str) -> CaptionOptions:
    rows = len(corpus.examples) if kind == "cuda" else 0
    options = options.with_defaults(
        arch=None if options.bert else next(name for name, fewest in _ROWS_FOR_PRESET.items() if rows >= fewest),
        max_tokens=96,
        feature_as="cross-attention",
    )
    if not (options.bert or options.tokenizer):
        options = options.with_defaults(vocab_size=_TOKENS_FOR_EACH_LANGUAGE[kind] * min(len(corpus.languages), 16))
    if options.concepts == 0:
        return options
    if options.concepts_by == "retrieval" and corpus.has_images:
        raise InputError("--concepts-by retrieval needs the sentences' embeddings. Train with --text-only first.")
    # The sentences may have none of a list's phrases.
    retrieves = options.gap == "projection" and options.concept_list is None
    options = options.with_defaults(concepts_by="retrieval" if retrieves else "encoder")
    return options.with_defaults(
        concepts=8 if options.concepts_by == "retrieval" else 16,
        concepts_in="prefix" if options.feature_as == "prefix" else "memory",
        concept_count=None if options.concept_list else 1000,
    )


def _with_gap(options: CaptionOptions, base: BaseModels, has_images: bool) -> CaptionOptions:
    earlier = base.earlier.decoder.config.space if base.earlier else None
    usual = "mean" if options.pictures is not None or (has_images and not earlier) else "projection"
    options = options.with_defaults(gap=earlier.gap if earlier and options.pictures is None else usual)
    if earlier and (earlier.gap == "none") != (options.gap == "none"):
        raise InputError(f"The model of --from was trained with --gap {earlier.gap}, and cannot read other features.")
    if options.gap == "projection" and has_images and not (earlier and earlier.bank_size):
        raise InputError(
            "--gap projection needs the sentences' embeddings. Train with --text-only first, or use --gap mean."
        )
    if options.gap == "mean" and not (
        has_images or options.pictures is not None or (earlier and earlier.gap == "mean")
    ):
        raise InputError("--gap mean needs the images' mean. Give a folder of them with --pictures.")
    options.require("it belongs to --gap projection", options.gap == "projection", "gap_scale")
    gap_scale = None
    if options.gap == "projection":
        gap_scale = earlier.gap_scale if earlier else 100.0
    return options.with_defaults(gap_scale=gap_scale)
