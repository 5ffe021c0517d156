"""Whether training helped, in plain words."""

from dataclasses import dataclass
from typing import Any, Literal

from diptych.console import counted
from diptych.data.splits.holdout import FEWEST_TO_JUDGE, FEWEST_UNITS_TO_JUDGE
from diptych.evaluation.scores import Scores
from diptych.evaluation.unseen import Unseen
from diptych.metrics.bootstrap import Comparison, compare
from diptych.metrics.titles import TITLES, scored_items

Outcome = Literal["helped", "hurt", "unclear", "too_few", "not_held_out"]
Pair = tuple[Scores, Scores]  # before and after
_VERDICTS = {
    "helped": "Training helped on this data.",
    "hurt": "Training did not help on this data: the scores got worse. Try more data, or a lower --lr.",
    "unclear": "Training did not help measurably on this data: the change is within chance.",
}


@dataclass(frozen=True)
class Change:
    """A split's scores before and after. The comparisons and the outcome rest on its unseen rows alone."""

    name: str
    before: Scores
    after: Scores
    unseen: Unseen[Any]
    judged: Pair | None  # the scores of those rows
    comparisons: dict[str, Comparison]
    outcome: Outcome
    fallback: str = ""  # what is handed over, if the trained model lost to the baseline

    @property
    def is_partial(self) -> bool:
        return self.judged is not None and self.judged[1] is not self.after

    @property
    def fairest(self) -> Pair:
        return self.judged or (self.before, self.after)

    @property
    def numbers(self) -> str:
        """Empty if nothing was judged."""
        if self.judged is None or self.fallback:
            return ""
        name = self.judged[1].headline
        headline = self.comparisons[name]
        gain = headline.gain
        count, unit = scored_items(self.after.values)
        among = f" on the {self.unseen.count:,} unseen of {count:,} {unit}s" if self.is_partial else ""
        return (
            f"{TITLES[name]} went from {headline.before.value:.1f} to {headline.after.value:.1f}{among} "
            f"({gain.value:+.1f} points; 95% interval {gain.low:+.1f} to {gain.high:+.1f})."
        )

    @property
    def verdict(self) -> str:
        unseen = self.unseen
        count, unit = scored_items(self.after.values)
        if self.fallback:
            return f"Training did not help on this data, so {self.fallback}."
        if self.outcome in _VERDICTS:
            return f"{_VERDICTS[self.outcome]} {unseen.caveat}".rstrip()
        needed = f"It takes a --test set of {FEWEST_TO_JUDGE} or more unseen {unit}s"
        left = counted(unseen.count, unit)
        if unseen.groups < unseen.count:
            needed += f", in {FEWEST_UNITS_TO_JUDGE} or more groups"
            left += f" in {counted(unseen.groups, 'group')}"
        if self.outcome == "too_few":
            return f"{left if unseen.count else counted(count, unit)} are too few to judge by. {needed}."
        if unseen.count:
            return f"The model has seen all but {left}, so these scores prove nothing. {needed}."
        where = "training data" if unseen.trained else "data that chose the model"
        return f"These scores are on {where}, so they prove nothing. {needed}."

    @property
    def summary(self) -> str:
        return f"{self.verdict} {self.numbers}".rstrip()


def judge(name: str, whole: Pair, unseen: Unseen[Any], judged: Pair | None) -> Change:
    """`judged` are the scores of `unseen.part`."""
    comparisons: dict[str, Comparison] = {}
    if judged is not None:
        before, after = judged
        comparisons = {
            metric: compare(before.tallies[metric], tally, unseen.units) for metric, tally in after.tallies.items()
        }
    outcome: Outcome
    if judged is not None and unseen.suffices:
        gain = comparisons[judged[1].headline].gain
        if gain.low > 0:
            outcome = "helped"
        elif gain.high < 0:
            outcome = "hurt"
        else:
            outcome = "unclear"
    elif unseen.trained or unseen.validated >= FEWEST_TO_JUDGE:
        outcome = "not_held_out"
    else:
        outcome = "too_few"
    return Change(name, *whole, unseen, judged, comparisons, outcome)
