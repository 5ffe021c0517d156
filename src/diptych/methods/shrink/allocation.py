"""Spending a budget of parameters where they prevent the most error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from diptych.methods.shrink.sizes import Budget, TowerSize
from diptych.models.config import LayerConfig, TransformerConfig

# A tower's blocks may keep this much more than the share that all blocks keep, so that both towers get faster.
SLACK, _DEEP_CUT = 0.12, 0.6  # Below that share, half as much weighs alike.


@dataclass(frozen=True)
class Curve:
    """One branch's choices, from all of its heads or units down to none."""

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
        size, error = self.sizes[self.place], self.curve.errors[self.place]
        later = (place for place in range(self.place + 1, len(self.sizes)) if size - self.sizes[place] <= most)
        return min((((self.curve.errors[one] - error) / (size - self.sizes[one]), one) for one in later), default=None)


def block_share(budget: Budget, sizes: Mapping[str, TowerSize]) -> float:
    """The share of their parameters that the blocks can keep at full width. Below zero, the rest alone is too large."""
    blocks = budget.current({name: one.blocks(one.shape.width, one.shape.layers) for name, one in sizes.items()})
    return 1 - (budget.current(whole_sizes(sizes)) - budget.parameters) / blocks


def whole_sizes(sizes: Mapping[str, TowerSize]) -> dict[str, int]:
    return {name: one.exact(one.shape.width, one.shape.layers) for name, one in sizes.items()}


def allocate(
    budget: Budget, curves: Mapping[str, Sequence[Curve]], sizes: Mapping[str, TowerSize]
) -> dict[str, list[int]]:
    """The heads or units that each branch of the budget's towers keeps."""
    choices = {
        name: [
            _Choice([sizes[name].branch(number % 2 == 1, sizes[name].shape.width, n, min(n, 1)) for n in one.kept], one)
            for number, one in enumerate(curves[name])
        ]
        for name in budget.towers
    }
    for own in choices.values():
        # Without any head, the pooled token would read nothing.
        vital = max(own[::2], key=lambda choice: choice.curve.errors[-1])
        vital.sizes = vital.sizes[:-1] or vital.sizes
    excess, share = budget.current(whole_sizes(sizes)) - budget.parameters, block_share(budget, sizes)
    most = share + (SLACK if share > _DEEP_CUT else SLACK / 2)
    for own in choices.values():
        excess -= _cut(own, round((1 - most) * sum(choice.sizes[0] for choice in own)))
    every = [choice for own in choices.values() for choice in own]
    _trade(every, excess - _cut(every, excess))
    return {name: [choice.curve.kept[choice.place] for choice in own] for name, own in choices.items()}


def even_layers(shape: TransformerConfig, share: float) -> list[LayerConfig]:
    return [LayerConfig(heads=round(one.heads * share), mlp_width=round(one.mlp_width * share)) for one in shape.layers]


def _cut(choices: Sequence[_Choice], wanted: int) -> int:
    """Save as near to `wanted` parameters as the steps allow. Returns what was saved."""
    steps = [one.sizes[0] - one.sizes[1] for one in choices if len(one.sizes) > 1]
    saved, overshoot = 0, min(steps, default=0) // 2
    while cuts := [(cut, one) for one in choices if (cut := one.cheapest_cut(wanted - saved + overshoot))]:
        (_, place), choice = min(cuts, key=lambda pair: pair[0])
        saved += choice.sizes[choice.place] - choice.sizes[place]
        choice.place = place
    return saved


def _trade(choices: Sequence[_Choice], wanted: int) -> None:
    """If only heads are left to cut, and each saves too much, one goes and units come back."""
    steps = [one.sizes[0] - one.sizes[1] for one in choices if len(one.sizes) > 1]
    cuttable = [one for one in choices if one.place + 1 < len(one.sizes)]
    if not cuttable or wanted <= min(steps):
        return
    cut = min(cuttable, key=lambda one: one.curve.errors[one.place + 1] - one.curve.errors[one.place])
    places, spare = [one.place for one in choices], cut.sizes[cut.place] - cut.sizes[cut.place + 1] - wanted
    cut.place += 1
    while fitting := [one for one in choices if one.place and one.last_saving <= spare]:
        best = max(fitting, key=lambda one: one.last_error / one.last_saving)
        spare, best.place = spare - best.last_saving, best.place - 1
    for one, place in zip(choices, places, strict=True) if spare > wanted else ():
        one.place = place
