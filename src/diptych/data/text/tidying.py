"""Text as a person would write it."""

import unicodedata

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffefー]"
_LOOSE_SPACE = regex.compile(
    rf" (?=[.,](?:$|[ .])|'s\b|n't\b|[)\]])|(?<=[(\[]) |(?<={_UNSPACED}) (?={_UNSPACED})|[\ufffd\p{{Cc}}]"
)


def tidy(text: str) -> str:
    """Without the spaces that tokenised corpora have before a full stop, or between Chinese characters."""
    return _LOOSE_SPACE.sub("", " ".join(unicodedata.normalize("NFC", text).split())).strip()
