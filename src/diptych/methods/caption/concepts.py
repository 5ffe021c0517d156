"""Mining a corpus's commonest noun phrases and verbs, with no parser.

A phrase is a run of words between function words. In English, a word counts as a verb if the corpus has its -ing form
and seldom puts an article before it. In any other language, all runs count as nouns.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import regex

from diptych.metrics.words import is_unspaced, words_of

_ARTICLES = frozenset("a an the".split())
_FUNCTION_WORDS = frozenset(
    """the a an of and in on with is are to at for by from der das ein eine einem einer und mit auf ist im le la les un
    une des du et dans sur avec el los las una en del il di che della um uma com em na het een op och med på ett się
    jest z w bir ve ile yang dan dengan của và một ja""".split()
)
_BREAKS = _FUNCTION_WORDS | frozenset(
    """'s about above across after against along alongside amid among another around as away be been before behind being
    below beneath beside between both but down during each front has have he her him his inside into it its near nearby
    next not off onto or other out outside over she some that their them there these they this those through together
    top toward towards under underneath up very was were what where which while who whose 的 在 了 着 和 一 个 上 里 有
    の に を が は で と""".split()
)
_CLAUSES = regex.compile(r"[.,;:!?()\"，。、；]")
_LONGEST = 3
_MOST_SENTENCES = 200_000
_FRACTION_AFTER_ARTICLE = 0.15  # from which a word is no verb


def mine_concepts(sentences: Sequence[str], count: int, kind: str) -> list[str]:
    """Commonest first."""
    sampled = sentences[:: 1 + len(sentences) // _MOST_SENTENCES]
    clauses = [words_of(clause) for sentence in sampled for clause in _CLAUSES.split(sentence)]
    verbs = _verbs(clauses)
    phrases = Counter[str]()
    for words in clauses:
        if kind != "verbs":
            phrases.update(_noun_phrases(words, verbs))
        if kind != "nouns":
            phrases.update(verbs[word] for word in words if word in verbs)
    return sorted(phrases, key=lambda phrase: (-phrases[phrase], phrase))[:count]


def mentions_in(sentences: Sequence[str], concepts: Sequence[str]) -> list[set[int]]:
    """The places of the concepts that each sentence has. A verb counts in any form."""
    places = {tuple(words_of(concept)): place for place, concept in enumerate(concepts)}
    lengths = set(map(len, places)) - {0}
    all_words = list(map(words_of, sentences))
    verbs = _verbs(all_words)
    mentions = []
    for words in all_words:
        runs = {tuple(words[start : start + length]) for length in lengths for start in range(len(words))}
        runs |= {(verbs[word],) for word in words if word in verbs}
        mentions.append({places[run] for run in runs if run in places})
    return mentions


def _verbs(clauses: list[list[str]]) -> dict[str, str]:
    """Each form with its -ing form."""
    uses = Counter(word for words in clauses for word in words)
    as_noun = Counter(second for words in clauses for first, second in pairwise(words) if first in _ARTICLES)
    verbs = {}
    for word in uses:
        stem = word.removesuffix("s")
        forms = [word] if word.endswith("ing") else [stem + "ing", stem[:-1] + "ing", stem + stem[-1:] + "ing"]
        spellings = {word, stem}
        noun_uses = sum(as_noun[spelling] for spelling in spellings)
        is_noun = noun_uses >= _FRACTION_AFTER_ARTICLE * sum(uses[spelling] for spelling in spellings)
        attested = [form for form in forms if len(form) > 5 and 10 * uses[form] >= uses[word] and uses[form]]
        if attested and not is_noun and word not in _BREAKS:
            verbs[word] = attested[0]
    return verbs


def _noun_phrases(words: list[str], verbs: dict[str, str]) -> Iterator[str]:
    """Of each run, its last words: 'dog', 'brown dog' and 'big brown dog'."""
    for is_break, group in groupby(words, lambda word: word in _BREAKS or word in verbs or word.isdecimal()):
        run = [] if is_break else list(group)
        if run and is_unspaced(run[0]):  # Words' ends are unknown, so every pair of characters may be one.
            yield from map("".join, pairwise(run)) if len(run) > 1 else run
        else:
            yield from (" ".join(run[-length:]) for length in range(1, min(len(run), _LONGEST) + 1))
