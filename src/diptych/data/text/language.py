"""Whether texts are in English, and whether a text encoder can read them.

A tokenizer shatters a language that it was not made for, but it also shatters English jargon and product codes. So
shattering counts only where a language identifier finds another language.
"""

import re
import textwrap
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

from diptych.data.text.tokenizer import Tokenizer

_MOST_SAMPLED = 500
_MOST_WORDS = 10_000
_MOST_PASSAGES = 100
_LETTERS_IN_A_PASSAGE = 60
# Latin is that of medicine and biology, Nigerian Pidgin is what terse English looks like, and zxx is no language.
_AS_ENGLISH = ("en", "la", "pcm", "zxx")
_LEAST_CHANCE = 0.4  # of the likeliest language
_LEAST_ODDS = 10  # of that language against English
_LEAST_CHANCE_OF_A_LIST = 0.9
_FOREIGN_LETTER = re.compile("[^a-zéèêàâçïîôûñ]")  # English borrows words with these accents.
_FEWEST_MULTILINGUAL = 100_000  # tokens; English vocabularies have up to half as many
_ONE_SIGN_PER_SYLLABLE = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL")


def seems_english(texts: Sequence[str]) -> bool:
    """Unless the script or the identifier says otherwise. It takes a few words to tell."""
    words = _sampled_words(texts)
    if not _is_latin(_scripts(words)):
        return False
    if 3 * sum(bool(_FOREIGN_LETTER.search(word)) for word in words) >= max(len(words), 1):
        return False
    passages = textwrap.wrap(" ".join(words), _LETTERS_IN_A_PASSAGE)
    passages = passages[:: 1 + len(passages) // _MOST_PASSAGES]
    # A list of single words, such as names of dishes, is no sentence in any language.
    is_list = len(words) < 2 * min(len(texts), _MOST_SAMPLED)
    least_chance = _LEAST_CHANCE_OF_A_LIST if is_list else _LEAST_CHANCE
    return 2 * sum(_is_foreign(passage, least_chance) for passage in passages) < max(len(passages), 1)


def is_unreadable(texts: Sequence[str], tokenizer: Tokenizer) -> bool:
    if not (words := _sampled_words(texts)):
        return False
    scripts = _scripts(words)
    ids = [token for row in tokenizer.pieces([" ".join(words)]) for token in row]
    if sum(token == tokenizer.rules.unknown_id for token in ids) >= 0.1 * max(len(ids), 1):
        return True
    if tokenizer.has_at_least(_FEWEST_MULTILINGUAL):
        return False
    tokens_per_letter = len(ids) / len(scripts)
    if sum(script in _ONE_SIGN_PER_SYLLABLE for script in scripts) > len(scripts) / 3:
        return tokens_per_letter > 1.3
    if not _is_latin(scripts):
        return tokens_per_letter > 0.7
    return tokens_per_letter > 0.33 and not seems_english(texts)


def _is_foreign(passage: str, least_chance: float) -> bool:
    if " " not in passage:
        return False  # English borrows single words from everywhere.
    ranked = _identifier().rank(passage)
    chances = dict(ranked)
    language, chance = ranked[0]
    return language not in _AS_ENGLISH and chance >= max(least_chance, _LEAST_ODDS * chances["en"])


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # It takes a second to load.

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _sampled_words(texts: Sequence[str]) -> list[str]:
    sample = texts[:: max(1, len(texts) // _MOST_SAMPLED)]
    return [word for text in sample for word in re.findall(r"[^\W\d_]+", text.lower())][:_MOST_WORDS]


def _scripts(words: Sequence[str]) -> list[str]:
    return [unicodedata.name(letter, "?").split()[0] for word in words for letter in word]


def _is_latin(scripts: Sequence[str]) -> bool:
    return scripts.count("LATIN") >= len(scripts) * 2 / 3
