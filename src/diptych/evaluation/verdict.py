"""Whether training helped, in plain words."""

from dataclasses import dataclass
from typing import Literal

from diptych.evaluation.scores import Scores
from diptych.metrics.bootstrap import Comparison, compare
from diptych.metrics.titles import TITLES, scored_items

FEWEST_TO_JUDGE = 20  # pictures; a bootstrap over fewer is too sure of itself
Outcome = Literal["helped", "hurt", "unclear", "too_few", "not_held_out"]


@dataclass(frozen=True)
class Change:
    """One set's scores before and after."""

    name: str
    before: Scores
    after: Scores
    comparisons: dict[str, Comparison]
    outcome: Outcome

    @property
    def numbers(self) -> str:
        headline = self.comparisons[self.after.headline]
        gain = headline.gain
        return (
            f"{TITLES[self.after.headline]} went from {headline.before.value:.1f} to {headline.after.value:.1f} "
            f"({gain.value:+.1f} points; 95% interval {gain.low:+.1f} to {gain.high:+.1f})."
        )

    @property
    def verdict(self) -> str:
        count, unit = scored_items(self.after.values)
        return {
            "helped": "Training helped.",
            "hurt": "Training did not help: the scores got worse. Try more data, or a lower --lr.",
            "unclear": "Training did not help measurably: the change is within chance.",
            "too_few": f"{count} {unit}s are too few to judge by. It takes a test set of {FEWEST_TO_JUDGE} or more.",
            "not_held_out": "These scores are on the training data, so they prove nothing."
            + (f" {count} {unit}s are too few to judge by." if count < FEWEST_TO_JUDGE else ""),
        }[self.outcome]


def judge(name: str, before: Scores, after: Scores, held_out: bool = True) -> Change:
    comparisons = {metric: compare(before.tallies[metric], tally) for metric, tally in after.tallies.items()}
    gain = comparisons[after.headline].gain
    outcome: Outcome = "helped" if gain.low > 0 else "hurt" if gain.high < 0 else "unclear"
    if not held_out:
        outcome = "not_held_out"
    elif scored_items(after.values)[0] < FEWEST_TO_JUDGE:
        outcome = "too_few"
    return Change(name, before, after, comparisons, outcome)
