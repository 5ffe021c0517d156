"""Answers and their soft scores."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from diptych.data.rows import clean
from diptych.data.text.files import read_lines, read_text
from diptych.errors import InputError

_FULL_PANEL = 10  # VQA's annotators for each question
_NUMBERS = {word: str(n) for n, word in enumerate("zero one two three four five six seven eight nine ten".split())}
_NUMBERS["none"] = "0"
_CONTRACTIONS = {
    word.replace("'", ""): word
    for word in """ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't he's isn't o'clock shouldn't
    that's there's they're wasn't weren't what's where's who's won't wouldn't you're""".split()
}
_DROPPED = re.compile(r"(?<=\d),(?=\d)|\.(?!\d)")
_SPACED = re.compile(r"""[;/\[\]"{}()=+\\_\-><@`,?!]""")


def answer_name(answer: str) -> str:
    """Case and spacing make no different answer."""
    return clean(" ".join(answer.casefold().split()))


def vqa_name(answer: str) -> str:
    """By the benchmark's rules, nor do punctuation, articles and the spelling of small numbers."""
    words = _SPACED.sub(" ", _DROPPED.sub("", answer_name(answer))).split()
    kept = [_NUMBERS.get(word, _CONTRACTIONS.get(word, word)) for word in words if word not in ("a", "an", "the")]
    return " ".join(kept) or answer_name(answer)


def free_name(answer: str) -> str:
    """For a freely written answer. Signs count, as in -5 and B+, but no closing mark or comma between words."""
    words = answer_name(answer).rstrip(".!。").replace(", ", " ").split()
    kept = [word for word in words[:-1] if word not in ("a", "an", "the")] + words[-1:]
    return " ".join(_NUMBERS.get(word, word) for word in kept)


def soft_scores(votes: Sequence[str]) -> tuple[tuple[str, float], ...]:
    """Of a full panel, 1, 2, 3 and 4 votes earn 0.3, 0.6, 0.9 and 1. Of fewer, an answer's votes over the winner's."""
    counts = Counter(filter(None, votes)).most_common()
    if len(votes) >= _FULL_PANEL:
        return tuple((name, min(1.0, round(0.3 * count, 1))) for name, count in counts)
    return tuple((name, count / counts[0][1]) for name, count in counts)


def read_answer_list(path: Path) -> list[str]:
    """One on each line, a JSON list, or a JSON object from answer to place, such as ans2label.json."""
    if path.suffix.lower() != ".json":
        listed = [line for line in read_lines(path) if line.strip()]
    else:
        try:
            listed = json.loads(read_text(path))
            if isinstance(listed, dict) and sorted(listed.values()) == list(range(len(listed))):
                listed = sorted(listed, key=listed.__getitem__)
        except (ValueError, TypeError, RecursionError):
            listed = []
    if not isinstance(listed, list) or len(listed) < 2 or not all(isinstance(item, str | int) for item in listed):
        raise InputError(f"{path} should list two answers or more: in lines, a JSON list, or as answer: place from 0.")
    names = [answer_name(str(answer)) for answer in listed]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} lists the answer '{twice[0]}' twice.")
    return names
