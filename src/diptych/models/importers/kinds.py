"""What kind of model a Transformers config describes, by that library's own lists."""

from collections.abc import Mapping
from typing import Any

DUAL = "ZERO_SHOT_IMAGE_CLASSIFICATION"
LANGUAGE = "CAUSAL_LM"
VISION_LANGUAGE = "IMAGE_TEXT_TO_TEXT"
DETECTION = "OBJECT_DETECTION"
# A family may be on several lists, and the first names it.
KINDS = {
    DUAL: "a dual encoder",
    VISION_LANGUAGE: "a vision-language model that writes text",
    DETECTION: "an object detector",
    "ZERO_SHOT_OBJECT_DETECTION": "a detector of objects named in text",
    "IMAGE_CLASSIFICATION": "an image model",
    "SPEECH_SEQ_2_SEQ": "a speech model",
    "SEQ_TO_SEQ_CAUSAL_LM": "a text-to-text model",
    "MASKED_LM": "a text encoder",
    LANGUAGE: "a language model",
}


def can_do(config: Mapping[str, Any], task: str) -> bool:
    from transformers.models.auto import modeling_auto

    if task == LANGUAGE and can_do(config, "MASKED_LM") and not config.get("is_decoder"):
        return False  # BERT is on that list for when it is set up as a decoder.
    return str(config.get("model_type")) in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")


def is_vlm(config: Mapping[str, Any]) -> bool:
    """BLIP is on that list too, and serves as an encoder."""
    is_ours = config.get("model_type") in (None, "clip", "siglip")  # without importing Transformers
    return not is_ours and can_do(config, VISION_LANGUAGE) and not can_do(config, DUAL)


def describe_kind(config: Mapping[str, Any]) -> str:
    """Completes "It is"."""
    if (family := config.get("model_type")) is None:
        return "an image model from timm" if "architecture" in config else "a model that states no type"
    for task, kind in KINDS.items():
        if can_do(config, task):
            return f"{kind} ('{family}')"
    return f"a '{family}' model" + (" that needs code of its own" if "auto_map" in config else "")
