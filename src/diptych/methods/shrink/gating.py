"""Learned hard-concrete gates (Louizos et al., 2018) under a Lagrangian size target (Wu et al., 2023)."""

import copy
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
_BETA = 2 / 3  # the hard-concrete distribution's temperature
_LOW, _HIGH = -0.1, 1.1  # and the interval that it is stretched to
_FIRST_MULTIPLIER = 10.0
_WIDEST_SHIFT = 30.0  # of all logits, to meet a size; it closes or opens every gate


def open_chance(logits: Tensor) -> Tensor:
    return torch.sigmoid(logits + _BETA * math.log(-_HIGH / _LOW))


def sampled(logits: Tensor, uniform: Tensor) -> Tensor:
    stretched = (_HIGH - _LOW) * torch.sigmoid((torch.logit(uniform, 1e-6) + logits) / _BETA) + _LOW
    return stretched.clamp(0, 1)


class TowerLogits(nn.Module):
    """One tower's gates, as one vector: the hidden channels, then each layer's heads, MLP neurons and two branches."""

    def __init__(self, size: TowerSize, kinds: Collection[str]) -> None:
        super().__init__()
        self.size = size
        groups = [("hidden", size.shape.width)]
        for layer in size.shape.layers:
            groups += [("heads", layer.heads), ("units", layer.mlp_width), ("branches", 2)]
        self.kinds = [kind for kind, _ in groups]
        self.lengths = [length for _, length in groups]
        self.logits = nn.Parameter(torch.full((sum(self.lengths),), LARGEST_LOGIT))
        self.is_gated: Tensor
        is_gated = torch.cat([torch.full((length,), kind in kinds) for kind, length in groups])
        self.register_buffer("is_gated", is_gated, persistent=False)

    def forward(self, uniform: Tensor | None = None) -> TowerGates:
        """A draw; or without noise, each gate's chance to be open."""
        values = open_chance(self.logits) if uniform is None else sampled(self.logits, uniform)
        return self._grouped(torch.where(self.is_gated, values, 1.0).split(self.lengths))

    def discrete(self, shift: float, neuron_shift: float) -> TowerGates:
        """In each group, close as many of the lowest as are expected to be closed, had the logits been shifted."""
        logits = self.logits.detach().cpu()
        groups = []
        closing = zip(logits.split(self.lengths), self.is_gated.cpu().split(self.lengths), strict=True)
        for (group, is_gated), closed in zip(closing, self._closed(logits, shift, neuron_shift), strict=True):
            values = torch.where(is_gated, torch.sigmoid(0.8 * group / _BETA), 1.0)
            groups.append(values.index_fill(0, group.argsort(stable=True)[:closed], 0).to(self.logits.device))
        return self._grouped(groups)

    def parameters_at(self, shift: float, neuron_shift: float) -> int:
        logits = self.logits.detach().cpu()
        closed = self._closed(logits, shift, neuron_shift)
        width, *left = (length - count for length, count in zip(self.lengths, closed, strict=True))
        layers = []
        for heads, neurons, branches, branch_logits in zip(
            left[::3], left[1::3], left[2::3], logits.split(self.lengths)[3::3], strict=True
        ):
            is_open = branch_logits.argsort(stable=True).argsort() >= 2 - branches
            layers.append(LayerConfig(heads=heads if is_open[0] else 0, mlp_width=neurons if is_open[1] else 0))
        return self.size.exact(width, layers)

    def fewest(self) -> int:
        return self.parameters_at(-_WIDEST_SHIFT, 0)

    @torch.no_grad()
    def start_half_open(self, orders: Sequence[Tensor], kept: Sequence[int]) -> None:
        """Start half open the heads and MLP neurons of each branch that a ranking would drop."""
        groups = zip(self.kinds, self.logits.split(self.lengths), strict=True)
        ranked = [logits for kind, logits in groups if kind in ("heads", "units")]
        for logits, order, count in zip(ranked, orders, kept, strict=True):
            weakest = order[: max(0, len(order) - count)]
            logits[weakest] = torch.linspace(-1, 1, len(weakest), device=logits.device)

    def _closed(self, logits: Tensor, shift: float, neuron_shift: float) -> list[int]:
        counts = []
        for kind, group, is_gated in zip(
            self.kinds, logits.split(self.lengths), self.is_gated.cpu().split(self.lengths), strict=True
        ):
            shifted = group.double() + shift
            if kind == "units":
                shifted = shifted + neuron_shift
            chances = open_chance(shifted)
            closed = round(float(((1 - chances) * is_gated).sum()))
            counts.append(min(closed, len(group) - 2) if kind == "hidden" else closed)  # A norm needs two channels.
        # Without any head, the pooled token would read nothing. The best one stays, with its layer's branches.
        heads = [float(group.max()) if len(group) else -math.inf for group in logits.split(self.lengths)[1::3]]
        best = 1 + 3 * heads.index(max(heads))
        counts[best] = max(0, min(counts[best], self.lengths[best] - 1))
        counts[best + 2] = 0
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
        """One draw serves a whole step: every chunk, its replay, and every rank."""
        for name, tower in self.towers.items():
            uniform = torch.from_numpy(random.random(len(tower.logits), np.float32))
            self.noise[name] = to_device(uniform, tower.logits.device)

    @torch.no_grad()
    def chances(self) -> dict[str, TowerGates]:
        return {name: tower() for name, tower in self.towers.items()}

    def sparsities(self) -> Tensor:
        """The expected fraction of the base model's parameters that is gone, for each budget."""
        sizes = {name: tower.size.expected(tower()) for name, tower in self.towers.items()}
        return torch.stack([1 - budget.current(sizes) / budget.original for budget in self.budgets]).float()

    def forward(self, ramp: float) -> tuple[Tensor, dict[str, Tensor]]:
        """The size loss, `ramp` of the way to the budgets, and what to log. The multipliers climb this loss."""
        whole = whole_sizes({name: tower.size for name, tower in self.towers.items()})
        sizes = [
            (budget.current(whole) * (1 - ramp) + budget.parameters * ramp) / budget.original for budget in self.budgets
        ]
        sparsities = self.sparsities()
        targets = 1 - to_device(torch.tensor(sizes), sparsities.device)
        gaps = (targets - sparsities).clamp(min=0)
        diagnostics: dict[str, Tensor] = {}
        for place, budget in enumerate(self.budgets):
            prefix = f"{budget.towers[0]}_" if len(self.budgets) > 1 else ""
            values = sparsities[place], targets[place], *self.multipliers[place].detach().clone()
            names = "expected_sparsity", "target_sparsity", "multiplier_1", "multiplier_2"
            diagnostics |= {prefix + name: value for name, value in zip(names, values, strict=True)}
        return (self.multipliers * torch.stack([gaps, gaps.square()], dim=1)).sum(), diagnostics

    def discrete(self, to_size: bool) -> dict[str, TowerGates]:
        """The structure as it stands, or moved to meet the budgets, which rounding and a short run would miss."""
        gates: dict[str, TowerGates] = {}
        for budget in self.budgets:
            shifts = self._shifts(budget) if to_size else (0.0, 0.0)
            gates |= {name: self.towers[name].discrete(*shifts) for name in budget.towers}
        return gates

    @torch.no_grad()
    def clamp(self) -> None:
        for tower in self.towers.values():
            tower.logits.clamp_(-LARGEST_LOGIT, LARGEST_LOGIT)

    def _shifts(self, budget: Budget) -> tuple[float, float]:
        """One shift for all gates comes close. Another for the MLP neurons, the smallest parts, does the rest."""

        def excess(shift: float, neuron_shift: float) -> int:
            sizes = {name: self.towers[name].parameters_at(shift, neuron_shift) for name in budget.towers}
            return budget.current(sizes) - budget.parameters

        def with_neuron_shifts(shift: float) -> list[tuple[float, float]]:
            return [(shift, bound) for bound in _bracket(lambda neuron_shift: excess(shift, neuron_shift))]

        candidates = [pair for shift in _bracket(lambda shift: excess(shift, 0)) for pair in with_neuron_shifts(shift)]
        return min(candidates, key=lambda pair: abs(excess(*pair)))


class GatedRunner(TowerRunner):
    """In training, under the step's draw; otherwise as the tower would be if it were fused now."""

    def __init__(self, tower: Tower[Any], runtime: Runtime, gates: Gates, name: str) -> None:
        super().__init__(tower, runtime)
        self._logits = gates.towers[name]
        self._noise = gates.noise
        self._name = name

    def uncached(self, runtime: Runtime | None = None) -> TowerRunner:
        twin = copy.copy(self)
        twin.runtime = runtime or self.runtime
        return twin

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
