"""Every objective and task: how a row is made and corrupted, which heads read it, and their losses."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from diptych.data.details import Details
from diptych.methods.fusion import corruptions as c
from diptych.methods.fusion import losses
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.corruptions import Corruption, Draft
from diptych.methods.fusion.shape import Head


@dataclass(frozen=True)
class Objective:
    steps: tuple[Corruption, ...]
    heads: tuple[Head, ...]
    losses: tuple[losses.LossFunction, ...]
    needs: str = ""  # the column that a row must have filled
    metric: str = "accuracy"
    count: Callable[[Draft], int] = lambda draft: (
        sum(len(picks.places) for picks in draft.picks.values()) or len(draft.labels)
    )

    def has(self, *steps: Corruption) -> bool:
        return any(step in self.steps for step in steps)

    def takes(self, details: Details) -> bool:
        if self.needs == "knowledge":
            return bool(details.knowledge or details.graph)
        return not self.needs or bool(details.translation)

    @property
    def reads_regions(self) -> bool:
        """Whether it needs the regions as more than context."""
        return "match" in self.heads or self.has(c.mask_regions, c.mask_classes, c.mask_or_replace_regions)


def _image_only(objective: Objective) -> Objective:
    return replace(objective, steps=(*objective.steps, c.without_words))


def _question(draft: Draft) -> None:
    draft.sequences = [draft.dataset.plain(draft.example, draft.regions)]


def _alternatives(draft: Draft) -> None:
    example = draft.example
    details = example.sample.details
    picks = example.alternatives()
    draft.sequences = draft.dataset.alternatives(example, draft.regions, picks)
    draft.labels = [
        int(choice == details.choice and rationale in (None, details.rationale)) for choice, rationale in picks
    ]


_REGION_OBJECTIVES = {
    "mrfr": Objective((c.pair, c.mask_regions), ("features",), (losses.features,), metric="cosine"),
    "mrc": Objective((c.pair, c.mask_classes), ("classes",), (losses.top_class,)),
    "mrc-kl": Objective((c.pair, c.mask_classes), ("classes",), (losses.all_classes,)),
    "mrm-nce": Objective((c.pair, c.mask_or_replace_regions), ("features",), (losses.own_region,)),
}
OBJECTIVES = {
    "mlm": Objective((c.pair, c.mask_words), ("words",), (losses.words,)),
    "blind-mlm": Objective((c.pair, c.without_regions, c.mask_words), ("words",), (losses.words,)),
    **_REGION_OBJECTIVES,
    **{f"image-{name}": _image_only(objective) for name, objective in _REGION_OBJECTIVES.items()},
    "itm": Objective((c.pair, c.mismatching(c.swap_image)), ("match",), (losses.matching("regions"),)),
    "tlm": Objective((c.translations, c.co_mask), ("words",), (losses.words,), "translation"),
    "tlm-ni": Objective((c.translations, c.without_regions, c.co_mask), ("words",), (losses.words,), "translation"),
    "blind-tlm": Objective(
        (c.translations, c.without_regions, c.mask_words), ("words",), (losses.words,), "translation"
    ),
    "tlm-itm": Objective(
        (c.translations, c.mismatching(c.swap_image, c.swap_language)),
        ("match",),
        (losses.matching("regions"),),
        "translation",
    ),
    "vmlm": Objective((c.pair, c.mask_classes, c.name_classes), ("words",), (losses.class_words,)),
    "vmlm-soft": Objective((c.pair, c.mask_classes, c.spread_classes), ("words",), (losses.soft_class_words,)),
    "mmxlm": Objective(
        (c.pair, c.mask_words, c.mask_classes, c.name_classes), ("words",), (losses.words, losses.class_words)
    ),
    "mmxlm-soft": Objective(
        (c.pair, c.mask_words, c.mask_classes, c.spread_classes), ("words",), (losses.words, losses.soft_words)
    ),
    "itkm": Objective(
        (c.pair, c.mismatching(c.swap_image, c.swap_knowledge)), ("match",), (losses.matching("nodes"),), "knowledge"
    ),
    "mkm": Objective((c.pair, c.mask_knowledge), ("words", "nodes"), (losses.knowledge,), "knowledge"),
    # The tasks. Matching gets its sequences from `Negatives`.
    "match": Objective((), ("rank",), (losses.ranking,), count=lambda draft: len(draft.sequences) - 1),
    "vqa": Objective((_question,), ("answer",), (losses.answering,), count=lambda _: 1),
    "choice": Objective((_alternatives,), ("choice",), (losses.choosing,)),
    "classify": Objective((_question,), ("label",), (losses.labelling,), count=lambda _: 1),
}


def objectives_of(options: FusionOptions) -> list[Objective]:
    return [OBJECTIVES[name] for name in [mix.name for mix in options.mixes] or [options.task or ""]]


def names_classes(options: FusionOptions) -> bool:
    return any(objective.has(c.name_classes, c.spread_classes) for objective in objectives_of(options))
