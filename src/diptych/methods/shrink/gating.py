"""Learned hard-concrete gates (Louizos et al., 2018) under a Lagrangian size target (Wu et al., 2023)."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diptych.methods.shrink.allocation import whole_sizes
from diptych.methods.shrink.sizes import Budget, TowerSize
from diptych.models.config import LayerConfig
from diptych.models.gates import LayerGates, TowerGates
from diptych.models.runner import TowerRunner
from diptych.models.runtime import Runtime
from diptych.models.tower import Tower
from diptych.models.transfer import to_device

LARGEST_LOGIT = math.log(100)
_BETA, _LOW, _HIGH = 2 / 3, -0.1, 1.1
_FIRST_MULTIPLIER = 10.0
_WIDEST_SHIFT = 30.0  # of all logits, to meet a size; it closes or opens every gate


def open_chance(logits: Tensor) -> Tensor:
    return torch.sigmoid(logits + _BETA * math.log(-_HIGH / _LOW))


def sampled(logits: Tensor, uniform: Tensor) -> Tensor:
    stretched = (_HIGH - _LOW) * torch.sigmoid((torch.logit(uniform, 1e-6) + logits) / _BETA) + _LOW
    return stretched.clamp(0, 1)


class TowerLogits(nn.Module):
    """One tower's gates, as one embedding: the hidden channels, then each layer's heads, units and two branches."""

    def __init__(self, size: TowerSize, kinds: Collection[str]) -> None:
        super().__init__()
        self.size = size
        groups = [("hidden", size.shape.width)]
        for layer in size.shape.layers:
            groups += [("heads", layer.heads), ("units", layer.mlp_width), ("branches", 2)]
        self.kinds, self.lengths = [kind for kind, _ in groups], [length for _, length in groups]
        self.logits = nn.Parameter(torch.full((sum(self.lengths),), LARGEST_LOGIT))
        self.is_gated: Tensor
        is_gated = torch.cat([torch.full((length,), kind in kinds) for kind, length in groups])
        self.register_buffer("is_gated", is_gated, persistent=False)

    def forward(self, uniform: Tensor | None = None) -> TowerGates:
        """A draw; or without noise, each gate's chance to be open."""
        values = open_chance(self.logits) if uniform is None else sampled(self.logits, uniform)
        return self._grouped(torch.where(self.is_gated, values, 1.0).split(self.lengths))

    def discrete(self, shift: float, unit_shift: float) -> TowerGates:
        """In each group, close as many of the lowest as are expected to be closed, had the logits been shifted."""
        logits, groups = self.logits.detach().cpu(), []
        closing = zip(logits.split(self.lengths), self.is_gated.cpu().split(self.lengths), strict=True)
        for (own, is_gated), closed in zip(closing, self._closed(logits, shift, unit_shift), strict=True):
            values = torch.where(is_gated, torch.sigmoid(0.8 * own / _BETA), 1.0)
            groups.append(values.index_fill(0, own.argsort(stable=True)[:closed], 0).to(self.logits.device))
        return self._grouped(groups)

    def parameters_at(self, shift: float, unit_shift: float) -> int:
        logits = self.logits.detach().cpu()
        width, *left = (
            all_ - closed for all_, closed in zip(self.lengths, self._closed(logits, shift, unit_shift), strict=True)
        )
        layers = []
        for heads, units, branches, own in zip(
            left[::3], left[1::3], left[2::3], logits.split(self.lengths)[3::3], strict=True
        ):
            is_open = own.argsort(stable=True).argsort() >= 2 - branches
            layers.append(LayerConfig(heads=heads * bool(is_open[0]), mlp_width=units * bool(is_open[1])))
        return self.size.exact(width, layers)

    def fewest(self) -> int:
        return self.parameters_at(-_WIDEST_SHIFT, 0)

    @torch.no_grad()
    def doubt(self, orders: Sequence[Tensor], kept: Sequence[int]) -> None:
        """Start half open the heads and units of each branch that a ranking would drop."""
        groups = zip(self.kinds, self.logits.split(self.lengths), strict=True)
        own = [logits for kind, logits in groups if kind in ("heads", "units")]
        for logits, order, count in zip(own, orders, kept, strict=True):
            doubted = order[: max(0, len(order) - count)]
            logits[doubted] = torch.linspace(-1, 1, len(doubted), device=logits.device)

    def _closed(self, logits: Tensor, shift: float, unit_shift: float) -> list[int]:
        counts = []
        for kind, own, is_gated in zip(
            self.kinds, logits.split(self.lengths), self.is_gated.cpu().split(self.lengths), strict=True
        ):
            chances = open_chance(own.double() + shift + unit_shift * (kind == "units"))
            closed = round(float(((1 - chances) * is_gated).sum()))
            counts.append(min(closed, len(own) - 2) if kind == "hidden" else closed)  # A norm needs two channels.
        # Without any head, the pooled token would read nothing. The best one stays, with its layer's branches.
        heads = [float(own.max()) if len(own) else -math.inf for own in logits.split(self.lengths)[1::3]]
        best = 1 + 3 * heads.index(max(heads))
        counts[best], counts[best + 2] = max(0, min(counts[best], self.lengths[best] - 1)), 0
        return counts

    @staticmethod
    def _grouped(groups: Sequence[Tensor]) -> TowerGates:
        return TowerGates(groups[0], list(map(LayerGates, groups[1::3], groups[2::3], groups[3::3])))


class Gates(nn.Module):
    """The gates of the towers being shrunk, and two multipliers for each budget."""

    def __init__(self, sizes: Mapping[str, TowerSize], kinds: Collection[str], budgets: Sequence[Budget]) -> None:
        super().__init__()
        self.budgets = budgets
        self.noise: dict[str, Tensor] = {}
        self.towers = {name: TowerLogits(sizes[name], kinds) for budget in budgets for name in budget.towers}
        for name, logits in self.towers.items():
            self.add_module(name, logits)
        self.multipliers = nn.Parameter(torch.full((len(budgets), 2), _FIRST_MULTIPLIER))

    def draw(self, random: np.random.Generator) -> None:
        """One draw serves a whole step: every chunk, its replay, and every process."""
        for name, one in self.towers.items():
            self.noise[name] = to_device(
                torch.from_numpy(random.random(len(one.logits), np.float32)), one.logits.device
            )

    @torch.no_grad()
    def chances(self) -> dict[str, TowerGates]:
        return {name: one() for name, one in self.towers.items()}

    def sparsities(self) -> Tensor:
        """The expected share of the starting model's parameters that is gone, for each budget."""
        sizes = {name: one.size.expected(one()) for name, one in self.towers.items()}
        return torch.stack([1 - budget.current(sizes) / budget.original for budget in self.budgets]).float()

    def forward(self, ramp: float) -> tuple[Tensor, dict[str, Tensor]]:
        """The size loss, `ramp` of the way to the budgets, and what to log. The multipliers climb this loss."""
        whole = whole_sizes({name: one.size for name, one in self.towers.items()})
        sizes = [(one.current(whole) * (1 - ramp) + one.parameters * ramp) / one.original for one in self.budgets]
        sparsities = self.sparsities()
        targets = 1 - to_device(torch.tensor(sizes), sparsities.device)
        gaps = (targets - sparsities).clamp(min=0)
        facts: dict[str, Tensor] = {}
        for place, budget in enumerate(self.budgets):
            prefix = f"{budget.towers[0]}_" if len(self.budgets) > 1 else ""
            values = sparsities[place], targets[place], *self.multipliers[place].detach().clone()
            names = "expected_sparsity", "target_sparsity", "multiplier_1", "multiplier_2"
            facts |= {prefix + name: value for name, value in zip(names, values, strict=True)}
        return (self.multipliers * torch.stack([gaps, gaps.square()], dim=1)).sum(), facts

    def discrete(self, to_size: bool) -> dict[str, TowerGates]:
        """The structure as it stands, or moved to meet the budgets, which rounding and a short run would miss."""
        gates: dict[str, TowerGates] = {}
        for budget in self.budgets:
            shifts = self._shifts(budget) if to_size else (0.0, 0.0)
            gates |= {name: self.towers[name].discrete(*shifts) for name in budget.towers}
        return gates

    @torch.no_grad()
    def clamp(self) -> None:
        for one in self.towers.values():
            one.logits.clamp_(-LARGEST_LOGIT, LARGEST_LOGIT)

    def _shifts(self, budget: Budget) -> tuple[float, float]:
        """One shift for all gates comes close. Another for the units, which are the smallest parts, does the rest."""

        def excess(shift: float, unit_shift: float) -> int:
            sizes = {name: self.towers[name].parameters_at(shift, unit_shift) for name in budget.towers}
            return budget.current(sizes) - budget.parameters

        def with_units(shift: float) -> list[tuple[float, float]]:
            return [(shift, one) for one in _bracket(lambda unit_shift: excess(shift, unit_shift))]

        candidates = [pair for shift in _bracket(lambda shift: excess(shift, 0)) for pair in with_units(shift)]
        return min(candidates, key=lambda pair: abs(excess(*pair)))


class GatedRunner(TowerRunner):
    """In training, under the step's draw; otherwise as the tower would be if it were fused now."""

    def __init__(self, tower: Tower[Any], runtime: Runtime, gates: Gates, name: str) -> None:
        super().__init__(tower, runtime)
        self._logits, self._noise, self._name = gates.towers[name], gates.noise, name

    def compute(self, fetched: Any) -> Tensor:
        gates = self._logits(self._noise[self._name]) if self.tower.training else self._logits.discrete(0, 0)
        with self.runtime.autocast():
            return self.tower(fetched, gates=gates).hidden


def _bracket(rising: Callable[[float], int]) -> tuple[float, float]:
    low, high = -_WIDEST_SHIFT, _WIDEST_SHIFT
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if rising(middle) < 0 else (low, middle)
    return low, high
