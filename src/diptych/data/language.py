"""Whether a text encoder can read some captions, judged by its vocabulary.

A tokenizer shatters a language that it was not made for, but it also shatters English jargon and
product codes. So shattering counts only beside a sign that the text is not English.
"""

import re
import unicodedata
from collections.abc import Sequence

from diptych.data.tokenizer import Tokenizer

_MOST_SAMPLED = 500
_ENGLISH = frozenset("the a an of and in on with is are to at for by from".split())
_OTHER_LATIN = frozenset(
    """der die das ein eine einem einer und mit auf ist im le la les un une des du et dans sur avec el los las una
    con en del il di che della um uma com em na het een van op met och med på ett się jest z w bir ve ile yang dan
    dengan của và một ja""".split()
)
FUNCTION_WORDS = _ENGLISH | _OTHER_LATIN - {"die", "van", "con", "met"}
_ONE_SIGN_PER_SYLLABLE = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL")


def seems_english(captions: Sequence[str]) -> bool:
    """Unless the script or the function words say otherwise."""
    words = _sampled_words(captions)
    scripts, foreign = _scripts(words), sum(word in _OTHER_LATIN for word in words)
    is_latin = scripts.count("LATIN") >= len(scripts) * 2 / 3
    return is_latin and foreign <= max(sum(word in _ENGLISH for word in words), len(words) / 20)


def is_unreadable(captions: Sequence[str], tokenizer: Tokenizer) -> bool:
    if not (words := _sampled_words(captions)):
        return False
    scripts = _scripts(words)
    ids = [token for row in tokenizer.pieces([" ".join(words)]) for token in row]
    unknown_share = sum(token == tokenizer.rules.unknown_id for token in ids) / max(len(ids), 1)
    tokens_per_letter = len(ids) / len(scripts)
    if sum(script in _ONE_SIGN_PER_SYLLABLE for script in scripts) > len(scripts) / 3:
        shattered = tokens_per_letter > 1.3
    elif scripts.count("LATIN") < len(scripts) * 2 / 3:
        shattered = tokens_per_letter > 0.7
    else:
        shattered = tokens_per_letter > 0.33 and not seems_english(captions)
    return shattered or unknown_share >= 0.1


def unreadable_language_warning(captions: Sequence[str], tokenizer: Tokenizer) -> str | None:
    if not is_unreadable(captions, tokenizer):
        return None
    return (
        "The captions seem to be in a language that this text encoder does not read. Start from a multilingual "
        "model (--from google/siglip2-base-patch16-224), or pair the towers with --image-tower and --text-tower."
    )


def _sampled_words(captions: Sequence[str]) -> list[str]:
    sample = captions[:: max(1, len(captions) // _MOST_SAMPLED)]
    return [word for caption in sample for word in re.findall(r"[^\W\d_]+", caption.lower())]


def _scripts(words: Sequence[str]) -> list[str]:
    return [unicodedata.name(letter, "?").split()[0] for word in words for letter in word]
