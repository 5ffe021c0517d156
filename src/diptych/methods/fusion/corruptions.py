"""What pre-training does to a row. Each corruption takes a `Draft` and changes it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from diptych.errors import InputError
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.dataset import FusionDataset
from diptych.methods.fusion.readers.region_stores import Floats, Regions
from diptych.methods.fusion.region_classes import ClassWords
from diptych.methods.fusion.sequences import NO_WORDS, Kind, Picks, Sequence
from diptych.methods.fusion.shape import KNOWLEDGE
from diptych.methods.fusion.vocabulary import Example
from diptych.metrics.ranks import Indices

_MASKED, _REPLACED = 0.8, 0.1  # of the picks; the rest stay


@dataclass
class Draft:
    """One row on its way into a batch."""

    material: FusionDataset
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
        return self.material.examples[self.row]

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
    draft.sequences = [draft.material.sequence(draft.example, draft.regions)]


def translations(draft: Draft) -> None:
    words = draft.material.vocabulary.translated(draft.example.text, draft.example.translation)
    draft.sequences = [Sequence(words, draft.regions)]


def without_regions(draft: Draft) -> None:
    draft.change(regions=None)


def without_words(draft: Draft) -> None:
    draft.change(words=NO_WORDS, graph=None, is_referred_to=False)


def mask_words(draft: Draft) -> None:
    _hide_words(draft, draft.pick(np.flatnonzero(draft.sequence.words.is_ordinary), draft.options.word_mask))


def co_mask(draft: Draft) -> None:
    """A word of the first language goes together with its translation, so that only the image tells it."""
    words, way, random = draft.sequence.words, draft.options.co_masking, draft.random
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
    places, material = draft.picks["regions"].places, draft.material
    fates, features = draft.random.random(len(places)), draft.regions.features.copy()
    for place in places[(fates >= _MASKED) & (fates < _MASKED + _REPLACED)]:
        (foreign,) = material.regions([draft.random.choice(material.image_rows)])
        assert foreign is not None
        features[place] = draft.random.choice(foreign.features)
    draft.change(masked=places[fates < _MASKED], regions=replace(draft.regions, features=features))


def name_classes(draft: Draft) -> None:
    _retarget(draft, lambda words, classes, language: words.drawn(classes, language, draft.random))


def spread_classes(draft: Draft) -> None:
    _retarget(draft, ClassWords.spread)


def mask_knowledge(draft: Draft) -> None:
    graph, words = draft.sequence.graph, draft.sequence.words
    if graph is None:
        known = np.flatnonzero(words.is_ordinary & (words.types == KNOWLEDGE))
        return _hide_words(draft, draft.pick(known, draft.options.word_mask))
    places, nodes = draft.pick(np.arange(len(graph.nodes)), draft.options.word_mask), graph.nodes.copy()
    nodes[places], draft.picks["nodes"] = 0, Picks(places, graph.nodes[places])
    return draft.change(graph=replace(graph, nodes=nodes))


def swap_image(draft: Draft) -> bool:
    wrong = draft.material.wrong(draft.row, "picture", 1, draft.random)
    for regions in draft.material.regions(wrong):
        draft.change(regions=regions)
    return len(wrong) > 0


def swap_knowledge(draft: Draft) -> bool:
    own = draft.example

    def differs(one: Example) -> bool:
        known = one.knowledge, one.sample.details.graph_key
        return any(known) and known != (own.knowledge, own.sample.details.graph_key)

    if (other := draft.material.other(differs, draft.random)) is not None:
        words = draft.material.vocabulary.joined(replace(own, knowledge=other.knowledge).true_segments())
        draft.change(words=words, graph=draft.material.graph(other))
    return other is not None


def swap_language(draft: Draft) -> bool:
    """One of the two sentences."""
    own, material = draft.example, draft.material

    def differs(one: Example) -> object:
        is_apart = one.sample.image.key != own.sample.image.key and one.text != own.text
        return is_apart and one.translation not in ((), own.translation)

    if (other := material.other(differs, draft.random)) is not None:
        texts = (other.text, own.translation) if draft.random.random() < 0.5 else (own.text, other.translation)
        draft.change(words=material.vocabulary.translated(*texts))
    return other is not None


def mismatching(*swaps: Callable[[Draft], bool]) -> Corruption:
    """The label is 1 for a row that stays whole."""

    def corrupt(draft: Draft) -> None:
        is_swapped = draft.random.random() < draft.options.mismatch_share and swaps[draft.random.integers(len(swaps))](
            draft
        )
        draft.labels = [int(not is_swapped)]

    return corrupt


def _hide_words(draft: Draft, places: Indices) -> None:
    words, vocabulary = draft.sequence.words, draft.material.vocabulary
    fates, ids = draft.random.random(len(places)), words.ids.copy()
    random_ones = np.where(
        fates < _MASKED + _REPLACED, draft.random.choice(vocabulary.ordinary, len(places)), ids[places]
    )
    ids[places] = np.where(fates < _MASKED, vocabulary.config.mask_id, random_ones)
    draft.picks["words"] = Picks(places, words.ids[places])
    draft.change(words=replace(words, ids=ids))


def _retarget(draft: Draft, convert: Callable[[ClassWords, Floats, str], Indices | Floats]) -> None:
    assert draft.class_words is not None
    picks, language = draft.picks["regions"], draft.example.sample.details.language
    draft.picks["regions"] = Picks(
        picks.places, convert(draft.class_words, np.asarray(picks.truths, np.float32), language)
    )
