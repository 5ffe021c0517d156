"""Saying that a model cannot read a text. Imports no torch."""

from collections.abc import Sequence

from diptych.data.text.language import is_unreadable
from diptych.data.text.tokenizer import Tokenizer
from diptych.models.config import SIGLIP_2


def unreadable_language_warning(captions: Sequence[str], tokenizer: Tokenizer) -> str | None:
    if not is_unreadable(captions, tokenizer):
        return None
    return (
        "The captions seem to be in a language that this text encoder does not read. Start from a multilingual "
        f"model (--from {SIGLIP_2}), or pair the towers with --image-tower and --text-tower."
    )


def unreadable_text_warnings(model: object, texts: Sequence[str], what: str) -> list[str]:
    """One note or none. `what` is "the query" or "the labels"."""
    tokenizer = getattr(model, "tokenizer", None)
    if not isinstance(tokenizer, Tokenizer) or not is_unreadable(texts, tokenizer):
        return []
    return [
        f"The model cannot read {what}: its vocabulary is not made for that language, so the scores are unreliable. "
        f"Write in the model's language, or use a multilingual model such as {SIGLIP_2}."
    ]
