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
_ONE_SIGN_PER_SYLLABLE = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL")


def unreadable_language_warning(captions: Sequence[str], tokenizer: Tokenizer) -> str | None:
    sample = list(captions[:: max(1, len(captions) // _MOST_SAMPLED)])
    words = [word for caption in sample for word in re.findall(r"[^\W\d_]+", caption.lower())]
    if not words:
        return None
    scripts = [unicodedata.name(letter, "?").split()[0] for word in words for letter in word]
    ids = [token for row in tokenizer.pieces([" ".join(words)]) for token in row]
    unknown_share = sum(token == tokenizer.rules.unknown_id for token in ids) / max(len(ids), 1)
    tokens_per_letter = len(ids) / len(scripts)
    if sum(script in _ONE_SIGN_PER_SYLLABLE for script in scripts) > len(scripts) / 3:
        shattered = tokens_per_letter > 1.3
    elif scripts.count("LATIN") < len(scripts) * 2 / 3:
        shattered = tokens_per_letter > 0.7
    else:
        foreign = sum(word in _OTHER_LATIN for word in words)
        not_english = foreign > max(sum(word in _ENGLISH for word in words), len(words) / 20)
        shattered = not_english and tokens_per_letter > 0.33
    if not shattered and unknown_share < 0.1:
        return None
    return (
        "The captions seem to be in a language that this text encoder does not read. Start from a multilingual "
        "model (--from google/siglip2-base-patch16-224), or pair the towers with --image-tower and --text-tower."
    )
