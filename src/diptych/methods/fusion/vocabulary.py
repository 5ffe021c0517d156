"""From a row's texts to the words of a sequence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from diptych.data.dataset import Sample
from diptych.data.details import Mention, Text, plain
from diptych.data.text.tokenizer import Tokenizer
from diptych.errors import InputError
from diptych.methods.fusion.sequences import Words
from diptych.methods.fusion.shape import ANSWER, KNOWLEDGE, RATIONALE, REFERENCES, TEXT, WordConfig
from diptych.metrics.ranks import Indices

Ids = tuple[int, ...]
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, slots=True)
class Example:
    sample: Sample
    text: Ids
    choices: tuple[Ids, ...]
    rationales: tuple[Ids, ...]
    knowledge: Ids
    translation: Ids
    links: tuple[tuple[range, range], ...]  # the tokens of aligned words
    has_mentions: bool

    def segments(self, choice: int | None = None, rationale: int | None = None) -> list[tuple[Ids, int]]:
        """Each with its type."""
        parts = [(self.text, TEXT)]
        if choice is not None:
            parts.append((self.choices[choice], ANSWER))
        if rationale is not None:
            parts.append((self.rationales[rationale], RATIONALE))
        if self.knowledge:
            parts.append((self.knowledge, KNOWLEDGE))
        return parts

    def alternatives(self) -> list[tuple[int, int | None]]:
        """Each choice, and each rationale after the true choice."""
        picks: list[tuple[int, int | None]] = [(place, None) for place in range(len(self.choices))]
        return picks + [(self.sample.details.choice or 0, place) for place in range(len(self.rationales))]

    def true_segments(self) -> list[tuple[Ids, int]]:
        return self.segments(self.sample.details.choice, self.sample.details.rationale)


def texts_of(sample: Sample) -> list[Text]:
    details = sample.details
    return [
        details.text or (sample.caption,),
        details.translation,
        details.knowledge,
        *details.choices,
        *details.rationales,
    ]


def written_words(samples: Iterable[Sample]) -> list[str]:
    parts = (part for sample in samples for text in texts_of(sample) for part in text)
    return [part if isinstance(part, str) else part.name for part in parts if not isinstance(part, tuple)]


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, config: WordConfig) -> None:
        self.tokenizer = tokenizer
        self.config = config

    @cached_property
    def ordinary(self) -> Indices:
        return np.array(self.tokenizer.ordinary_ids())

    def examples(self, samples: Sequence[Sample]) -> list[Example]:
        examples: list[Example] = []
        for start in range(0, len(samples), _ROWS_AT_ONCE):
            words = list(dict.fromkeys(written_words(samples[start : start + _ROWS_AT_ONCE])))
            known = dict(zip(words, map(tuple, self.tokenizer.pieces(words)), strict=True))
            examples += (self._example(sample, known) for sample in samples[start : start + _ROWS_AT_ONCE])
        return examples

    def shown(self, text: Text) -> str:
        ready = [token for part in text if isinstance(part, tuple) for token in part]
        if not ready:
            return plain(text)
        return self.tokenizer.decode([token for token in ready if token < self.tokenizer.size])

    def joined(self, segments: Sequence[tuple[Ids, int]]) -> Words:
        """[CLS] a [SEP] b [SEP]. A separator has the type of what follows it."""
        start, end = self.config.rules.start_ids[0], self.config.rules.end_ids[-1]
        kept = self._cut([len(ids) for ids, _ in segments], 1 + len(segments))
        ids: list[int] = []
        types: list[int] = []
        specials: list[int] = []
        for (segment, kind), length in zip(segments, kept, strict=True):
            specials.append(len(ids))
            ids += [end if ids else start, *segment[:length]]
            types += [kind] * (1 + length)
        return _words([*ids, end], [*types, types[-1]], range(len(ids) + 1), [*specials, len(ids)])

    def translated(self, text: Ids, translation: Ids) -> Words:
        """<s> a </s> <s> b </s>, with positions that start again."""
        start, end = self.config.rules.start_ids[0], self.config.rules.end_ids[-1]
        first, second = self._cut([len(text), len(translation)], 4)
        ids = [start, *text[:first], end, start, *translation[:second], end]
        positions = [*range(first + 2), *range(second + 2)]
        return _words(ids, [TEXT] * len(ids), positions, [0, first + 1, first + 2, len(ids) - 1])

    def is_cut(self, example: Example) -> bool:
        longest = [max(map(len, texts)) for texts in (example.choices, example.rationales) if texts]
        lengths = [len(example.text), *longest, *map(len, filter(None, (example.knowledge, example.translation)))]
        return sum(lengths) + len(lengths) + 1 > self.config.rules.max_length

    def _cut(self, lengths: list[int], specials: int) -> list[int]:
        """The longest segments lose their ends first."""
        room = self.config.rules.max_length - specials
        kept = list(lengths)
        if sum(lengths) > room:
            for done, place in enumerate(sorted(range(len(kept)), key=kept.__getitem__)):
                kept[place] = min(kept[place], room // (len(kept) - done))
                room -= kept[place]
        return kept

    def _example(self, sample: Sample, known: dict[str, Ids]) -> Example:
        texts = texts_of(sample)
        pieces = [[self._ids(part, known) for part in text] for text in texts]  # by text, then by part
        text, translation, knowledge, *others = (tuple(token for ids in parts for token in ids) for parts in pieces)
        links = []
        if sample.details.alignment:
            first, second = (np.cumsum([0, *map(len, parts)]).tolist() for parts in pieces[:2])
            links = [(range(*first[a : a + 2]), range(*second[b : b + 2])) for a, b in sample.details.alignment]
        mentions = any(isinstance(part, Mention) for parts in texts for part in parts)
        count = len(sample.details.choices)
        choices = tuple(others[:count])
        rationales = tuple(others[count:])
        return Example(sample, text, choices, rationales, knowledge, translation, tuple(links), mentions)

    def _ids(self, part: str | Mention | Ids, known: dict[str, Ids]) -> Ids:
        if isinstance(part, str):
            return known[part]
        if isinstance(part, Mention):
            reference = self.config.first_reference + min(part.box, REFERENCES - 1)
            return (*known[part.name], reference) if reference < self.config.size else known[part.name]
        if max(part, default=0) >= self.config.size:
            raise InputError(f"A text store has the token {max(part)}, so it was made with another tokenizer.")
        return part


def _words(ids: Sequence[int], types: Sequence[int], positions: Sequence[int], specials: list[int]) -> Words:
    is_ordinary = np.ones(len(ids), bool)
    is_ordinary[specials] = False
    return Words(np.array(ids), np.array(types), np.array(positions), is_ordinary)
