"""Spending a budget of parameters where they prevent the most error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from diptych.methods.shrink.sizes import Budget, TowerSize
from diptych.models.config import LayerConfig, TransformerConfig

# A tower's blocks may keep this much more than the fraction that all blocks keep. So both towers get faster, and
# neither pays for the other with what the calibration does not show.
SLACK = 0.06


@dataclass(frozen=True)
class Curve:
    """One branch's choices, from all of its heads or MLP neurons down to none."""

    kept: list[int]
    errors: list[float]


@dataclass
class _Choice:
    sizes: list[int]
    curve: Curve
    place: int = 0

    @property
    def last_saving(self) -> int:
        return self.sizes[self.place - 1] - self.sizes[self.place]

    @property
    def last_error(self) -> float:
        return self.curve.errors[self.place] - self.curve.errors[self.place - 1]

    def cheapest_cut(self, most: int) -> tuple[float, int] | None:
        """The error for each parameter saved, and the place, of the best cut that saves no more than `most`."""
        size = self.sizes[self.place]
        error = self.curve.errors[self.place]
        later = (place for place in range(self.place + 1, len(self.sizes)) if size - self.sizes[place] <= most)
        cuts = (((self.curve.errors[place] - error) / (size - self.sizes[place]), place) for place in later)
        return min(cuts, default=None)


def block_fraction(budget: Budget, sizes: Mapping[str, TowerSize]) -> float:
    """The fraction of the blocks' parameters that can stay at full width. Below 0, the rest alone is too large."""
    blocks = budget.current({name: size.blocks(size.shape.width, size.shape.layers) for name, size in sizes.items()})
    return 1 - (budget.current(whole_sizes(sizes)) - budget.parameters) / blocks


def whole_sizes(sizes: Mapping[str, TowerSize]) -> dict[str, int]:
    return {name: size.exact(size.shape.width, size.shape.layers) for name, size in sizes.items()}


def allocate(
    budget: Budget, curves: Mapping[str, Sequence[Curve]], sizes: Mapping[str, TowerSize]
) -> dict[str, list[int]]:
    """The heads or MLP neurons that each branch of the budget's towers keeps."""
    choices = {name: _choices(curves[name], sizes[name]) for name in budget.towers}
    for branches in choices.values():
        # Without any head, the pooled token would read nothing.
        vital = max(branches[::2], key=lambda choice: choice.curve.errors[-1])
        vital.sizes = vital.sizes[:-1] or vital.sizes
    excess = budget.current(whole_sizes(sizes)) - budget.parameters
    fraction = block_fraction(budget, sizes)
    most = fraction + SLACK
    for branches in choices.values():
        excess -= _cut(branches, round((1 - most) * sum(choice.sizes[0] for choice in branches)))
    every = [choice for branches in choices.values() for choice in branches]
    _trade(every, excess - _cut(every, excess))
    return {name: [choice.curve.kept[choice.place] for choice in branches] for name, branches in choices.items()}


def even_layers(shape: TransformerConfig, fraction: float) -> list[LayerConfig]:
    return [
        LayerConfig(heads=round(layer.heads * fraction), mlp_width=round(layer.mlp_width * fraction))
        for layer in shape.layers
    ]


def _choices(curves: Sequence[Curve], size: TowerSize) -> list[_Choice]:
    """A tower's branches alternate between attention and MLP."""
    choices = []
    for number, curve in enumerate(curves):
        is_mlp = number % 2 == 1
        parameters = [size.branch(is_mlp, size.shape.width, kept, min(kept, 1)) for kept in curve.kept]
        choices.append(_Choice(parameters, curve))
    return choices


def _cut(choices: Sequence[_Choice], wanted: int) -> int:
    """Save as near to `wanted` parameters as the steps allow. Returns what was saved."""
    steps = [choice.sizes[0] - choice.sizes[1] for choice in choices if len(choice.sizes) > 1]
    saved = 0
    overshoot = min(steps, default=0) // 2
    while True:
        most = wanted - saved + overshoot
        cuts = [(cut, choice) for choice in choices if (cut := choice.cheapest_cut(most))]
        if not cuts:
            return saved
        (_, place), choice = min(cuts, key=lambda pair: pair[0])
        saved += choice.sizes[choice.place] - choice.sizes[place]
        choice.place = place


def _trade(choices: Sequence[_Choice], wanted: int) -> None:
    """If only heads are left to cut, and each saves too much, a head goes and MLP neurons come back."""
    steps = [choice.sizes[0] - choice.sizes[1] for choice in choices if len(choice.sizes) > 1]
    cuttable = [choice for choice in choices if choice.place + 1 < len(choice.sizes)]
    if not cuttable or wanted <= min(steps):
        return
    cut = min(cuttable, key=lambda choice: choice.curve.errors[choice.place + 1] - choice.curve.errors[choice.place])
    places = [choice.place for choice in choices]
    spare = cut.sizes[cut.place] - cut.sizes[cut.place + 1] - wanted
    cut.place += 1
    while fitting := [choice for choice in choices if choice.place and choice.last_saving <= spare]:
        best = max(fitting, key=lambda choice: choice.last_error / choice.last_saving)
        spare = spare - best.last_saving
        best.place = best.place - 1
    if spare > wanted:  # The trade misses the budget by more than no trade does.
        for choice, place in zip(choices, places, strict=True):
            choice.place = place
