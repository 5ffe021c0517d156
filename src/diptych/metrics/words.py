"""A caption as the words that are compared."""

import unicodedata

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}\p{{Katakana}}ー]]+"
_WORD = regex.compile(
    rf"""[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}* | [\p{{Katakana}}ー]+
    | n't\b | '(?:s|re|ve|ll|d|m)\b | \p{{N}}+(?:[.,:]\p{{N}}+)+ | {_LETTERS}(?:-{_LETTERS})*""",
    regex.VERSION1 | regex.VERBOSE,
)
_UNSPACED_SIGN = regex.compile(rf"[{_UNSPACED}\p{{Katakana}}]")


def words_of(caption: str) -> list[str]:
    """In lower case and without punctuation, much as the Penn Treebank splits English.

    Scripts without spaces go character by character, except that a run of katakana is one word.
    """
    return _WORD.findall(unicodedata.normalize("NFKC", caption).lower().replace("’", "'").replace("n't", " n't"))


def is_unspaced(word: str) -> bool:
    return _UNSPACED_SIGN.match(word) is not None
