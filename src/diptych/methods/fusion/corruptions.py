"""What pre-training does to a row. Each corruption takes a `Draft` and changes it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from diptych.data.questions.region_stores import Floats, Regions
from diptych.errors import InputError
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.dataset import FusionDataset
from diptych.methods.fusion.region_classes import ClassWords
from diptych.methods.fusion.sequences import NO_WORDS, Kind, Picks, Sequence
from diptych.methods.fusion.shape import KNOWLEDGE
from diptych.methods.fusion.vocabulary import Example
from diptych.metrics.ranks import Indices

# Fractions of the picks. The rest stay as they are.
_MASKED = 0.8
_REPLACED = 0.1


@dataclass
class Draft:
    """One row on its way into a batch."""

    dataset: FusionDataset
    row: int
    regions: Regions | None  # as they really are
    random: np.random.Generator
    options: FusionOptions
    class_words: ClassWords | None = None
    sequences: list[Sequence] = field(default_factory=list)
    picks: dict[Kind, Picks] = field(default_factory=dict)  # in the first sequence
    labels: list[int] = field(default_factory=list)  # of whole sequences

    @property
    def example(self) -> Example:
        return self.dataset.examples[self.row]

    @property
    def sequence(self) -> Sequence:
        return self.sequences[0]

    def change(self, **changes: object) -> None:
        self.sequences[0] = replace(self.sequence, **changes)  # type: ignore[arg-type]

    def pick(self, among: Indices, chance: float) -> Indices:
        """At least one, if there is any."""
        picked = among[self.random.random(len(among)) < chance]
        return picked if len(picked) or not len(among) else self.random.choice(among, 1)


Corruption = Callable[[Draft], None]


def pair(draft: Draft) -> None:
    draft.sequences = [draft.dataset.sequence(draft.example, draft.regions)]


def translations(draft: Draft) -> None:
    words = draft.dataset.vocabulary.translated(draft.example.text, draft.example.translation)
    draft.sequences = [Sequence(words, draft.regions)]


def without_regions(draft: Draft) -> None:
    draft.change(regions=None)


def without_words(draft: Draft) -> None:
    draft.change(words=NO_WORDS, graph=None, is_referred_to=False)


def mask_words(draft: Draft) -> None:
    _hide_words(draft, draft.pick(np.flatnonzero(draft.sequence.words.is_ordinary), draft.options.word_mask))


def co_mask(draft: Draft) -> None:
    """A word of the first language goes together with its translation, so that only the image tells it."""
    words = draft.sequence.words
    way = draft.options.co_masking
    random = draft.random
    second = int(np.flatnonzero(words.positions == 0)[1])
    shifted = (
        (range(1 + a.start, 1 + a.stop), range(second + 1 + b.start, second + 1 + b.stop))
        for a, b in draft.example.links
    )
    links = [(a, b) for a, b in shifted if a and b and a.stop < second and b.stop < len(words)]
    if not links or way == "none" or (way == "mix" and random.random() < 0.5):
        return mask_words(draft)
    chosen = set(draft.pick(np.unique([a.start for a, _ in links]), draft.options.word_mask))
    spans = dict.fromkeys(span for link in links if link[0].start in chosen for span in link)
    places = [place for span in spans for place in (span if way == "full" else [random.choice(span)])]
    return _hide_words(draft, np.unique(places))


def mask_regions(draft: Draft) -> None:
    assert draft.regions is not None
    places = draft.pick(np.arange(len(draft.regions)), draft.options.region_mask)
    draft.change(masked=places)
    draft.picks["regions"] = Picks(places, draft.regions.features[places])


def mask_classes(draft: Draft) -> None:
    """Only regions that have classes are picked."""
    assert draft.regions is not None
    if (classes := draft.regions.classes) is None or not classes.any():
        raise InputError(f"The regions of {draft.example.sample.image.name} have no classes.")
    places = draft.pick(np.flatnonzero(classes.any(1)), draft.options.region_mask)
    draft.change(masked=places)
    draft.picks["regions"] = Picks(places, classes[places])


def mask_or_replace_regions(draft: Draft) -> None:
    mask_regions(draft)
    assert draft.regions is not None
    places = draft.picks["regions"].places
    dataset = draft.dataset
    fates = draft.random.random(len(places))
    features = draft.regions.features.copy()
    for place in places[(fates >= _MASKED) & (fates < _MASKED + _REPLACED)]:
        (other,) = dataset.regions([draft.random.choice(dataset.image_rows)])
        assert other is not None
        features[place] = draft.random.choice(other.features)
    draft.change(masked=places[fates < _MASKED], regions=replace(draft.regions, features=features))


def name_classes(draft: Draft) -> None:
    _retarget(draft, lambda words, classes, language: words.drawn(classes, language, draft.random))


def spread_classes(draft: Draft) -> None:
    _retarget(draft, ClassWords.spread)


def mask_knowledge(draft: Draft) -> None:
    graph = draft.sequence.graph
    words = draft.sequence.words
    if graph is None:
        known = np.flatnonzero(words.is_ordinary & (words.types == KNOWLEDGE))
        return _hide_words(draft, draft.pick(known, draft.options.word_mask))
    places = draft.pick(np.arange(len(graph.nodes)), draft.options.word_mask)
    nodes = graph.nodes.copy()
    nodes[places] = 0
    draft.picks["nodes"] = Picks(places, graph.nodes[places])
    return draft.change(graph=replace(graph, nodes=nodes))


def swap_image(draft: Draft) -> bool:
    wrong = draft.dataset.wrong(draft.row, "picture", 1, draft.random)
    for regions in draft.dataset.regions(wrong):
        draft.change(regions=regions)
    return len(wrong) > 0


def swap_knowledge(draft: Draft) -> bool:
    example = draft.example

    def differs(candidate: Example) -> bool:
        known = candidate.knowledge, candidate.sample.details.graph_key
        return any(known) and known != (example.knowledge, example.sample.details.graph_key)

    if (other := draft.dataset.other(differs, draft.random)) is not None:
        words = draft.dataset.vocabulary.joined(replace(example, knowledge=other.knowledge).true_segments())
        draft.change(words=words, graph=draft.dataset.graph(other))
    return other is not None


def swap_language(draft: Draft) -> bool:
    """Replaces one of the two sentences."""
    example = draft.example
    dataset = draft.dataset

    def differs(candidate: Example) -> object:
        is_apart = candidate.sample.image.key != example.sample.image.key and candidate.text != example.text
        return is_apart and candidate.translation not in ((), example.translation)

    if (other := dataset.other(differs, draft.random)) is not None:
        texts = (other.text, example.translation) if draft.random.random() < 0.5 else (example.text, other.translation)
        draft.change(words=dataset.vocabulary.translated(*texts))
    return other is not None


def mismatching(*swaps: Callable[[Draft], bool]) -> Corruption:
    """The label is 1 for a row that stays whole."""

    def corrupt(draft: Draft) -> None:
        is_swapped = False
        if draft.random.random() < draft.options.mismatch_share:
            swap = swaps[draft.random.integers(len(swaps))]
            is_swapped = swap(draft)
        draft.labels = [int(not is_swapped)]

    return corrupt


def _hide_words(draft: Draft, places: Indices) -> None:
    words = draft.sequence.words
    vocabulary = draft.dataset.vocabulary
    fates = draft.random.random(len(places))
    ids = words.ids.copy()
    random_ids = draft.random.choice(vocabulary.ordinary, len(places))
    unmasked = np.where(fates < _MASKED + _REPLACED, random_ids, ids[places])
    ids[places] = np.where(fates < _MASKED, vocabulary.config.mask_id, unmasked)
    draft.picks["words"] = Picks(places, words.ids[places])
    draft.change(words=replace(words, ids=ids))


def _retarget(draft: Draft, convert: Callable[[ClassWords, Floats, str], Indices | Floats]) -> None:
    assert draft.class_words is not None
    picks = draft.picks["regions"]
    language = draft.example.sample.details.language
    draft.picks["regions"] = Picks(
        picks.places, convert(draft.class_words, np.asarray(picks.truths, np.float32), language)
    )
