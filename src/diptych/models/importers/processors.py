"""A checkpoint's rules for images and text."""

import json
from typing import Any

import sentencepiece

from diptych.data.media.preprocess import Preprocess
from diptych.data.text.tokenizer import TextRules, Tokenizer
from diptych.errors import InputError, first_line
from diptych.models.hub import has_tokenizer, is_open_clip
from diptych.models.importers.source import Source

PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# This one fits the long side, and pads to a square with the colour of its mean.
PADDING_PROCESSOR = "DeepseekVLImageProcessor"


def import_preprocess(source: Source, default: Preprocess) -> Preprocess:
    """`default` holds the family's usual rules, which a checkpoint need not repeat."""
    stored = source.optional_json("processor_config.json").get("image_processor")
    stored = stored or source.optional_json("preprocessor_config.json")
    rules = default.model_dump()
    resized = _side(stored.get("size"))
    cropped = _side(stored.get("crop_size"))
    if stored.get("image_processor_type") == PADDING_PROCESSOR and resized:
        if stored.get("image_mean") != [1, 1, 1]:
            raise InputError(f"Cannot import {source.name}: it pads images with another colour than white.")
        rules |= {"size": resized, "fit": "pad", "crop_share": 1.0}
    elif stored.get("do_center_crop", default.fit == "crop") and resized:
        cropped = cropped or resized
        rules |= {"size": cropped, "fit": "crop", "crop_share": min(1.0, cropped / resized)}
    elif resized:
        rules |= {"size": resized, "fit": "squash", "crop_share": 1.0}
    if stored.get("resample") is not None:
        rules["resample"] = PILLOW_FILTERS[stored["resample"]]
    for name, plain in (("mean", 0.0), ("std", 1.0)):
        value = (stored.get(f"image_{name}") or rules[name]) if stored.get("do_normalize", True) else plain
        rules[name] = (value,) * 3 if isinstance(value, int | float) else tuple(value)
    if not stored.get("do_rescale", True) or abs(255 * stored.get("rescale_factor", 1 / 255) - 1) > 1e-4:
        raise InputError(f"Cannot import {source.name}: its pixels are not scaled by 1/255.")
    return Preprocess(**rules)


def import_tokenizer(source: Source, max_length: int, lower_case: bool = False) -> Tokenizer:
    settings = source.optional_json("tokenizer_config.json")
    if settings.get("tokenizer_class") == "SiglipTokenizer" and (source.folder / "spiece.model").is_file():
        vocabulary = (source.folder / "spiece.model").read_bytes()
        pieces = sentencepiece.SentencePieceProcessor(model_proto=vocabulary)
        end = pieces.piece_to_id(_content(settings.get("eos_token", "</s>")))
        rules = TextRules(
            backend="siglip",
            max_length=max_length,
            lower_case=settings.get("do_lower_case", True),
            end_ids=(end,),
            pad_id=pieces.piece_to_id(_content(settings.get("pad_token", "</s>"))),
            unknown_id=pieces.unk_id(),
        )
        return Tokenizer(rules, vocabulary)
    theirs = _load_with_transformers(source)
    # The tokens that it puts around a word are the start and end tokens.
    bare, whole = (theirs("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    start = next(place for place in range(len(whole)) if whole[place : place + len(bare)] == bare)
    rules = TextRules(
        max_length=max_length,
        lower_case=lower_case,
        start_ids=tuple(whole[:start]),
        end_ids=tuple(whole[start + len(bare) :]),
        pad_id=theirs.pad_token_id or 0,
        unknown_id=theirs.unk_token_id,
    )
    return Tokenizer(rules, theirs.backend_tokenizer.to_str().encode())


def normalizing_first(vocabulary: bytes, steps: list[dict[str, Any]]) -> bytes:
    """A tokenizer.json that applies these normalizers before its own."""
    stored = json.loads(vocabulary)
    existing = [stored["normalizer"]] if stored.get("normalizer") else []
    return json.dumps(stored | {"normalizer": {"type": "Sequence", "normalizers": [*steps, *existing]}}).encode()


def _load_with_transformers(source: Source) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    # Given none of these files, Transformers would build a tokenizer that knows no word.
    if not has_tokenizer(source.folder):
        raise InputError(f"{source.name} has no tokenizer files. Save the tokenizer into the same folder.")
    # Left to read config.json itself, it would demand timm for timm's, and doubt SigLIP 2's token ids.
    stored = source.optional_json("config.json")
    config = PreTrainedConfig(tokenizer_class=stored.get("tokenizer_class"))
    config.model_type = stored.get("model_type", "")
    is_named = config.tokenizer_class or source.optional_json("tokenizer_config.json").get("tokenizer_class")
    if is_named:
        family = None
    elif is_open_clip(source.folder):
        family = "clip"
    else:
        family = config.model_type or None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source.folder, config=config, tokenizer_type=family, trust_remote_code=False
        )
    except Exception as error:  # Transformers raises many kinds for a folder that it cannot read.
        raise InputError(f"Cannot read the tokenizer of {source.name}: {first_line(error)}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizer of {source.name} has no tokenizer.json form, which Diptych needs.")
    return tokenizer


def _side(size: int | dict[str, int] | None) -> int | None:
    if not isinstance(size, dict):
        return size
    if size.get("height") != size.get("width"):
        raise ValueError("its images are not square")
    return size.get("height") or size.get("shortest_edge")


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]
