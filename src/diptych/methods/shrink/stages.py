"""The way from the base model to the student: each stage's size, and its steps."""

from dataclasses import dataclass

from diptych.engine.task import Phase
from diptych.errors import InputError
from diptych.methods.shrink.config import TOWERS, ShrinkOptions
from diptych.methods.shrink.fusing import towers_of
from diptych.methods.shrink.sizes import Budget, TowerSize
from diptych.models.dual_encoder import DualEncoder, count_parameters

_MOST_GATE_STEPS = 3000
_PAPERS_GATE_LR = 0.02
_GATE_TRAVEL = 18.0  # twice the way from an open gate's logit to a closed one's


@dataclass(frozen=True)
class Stage:
    number: int  # from 1
    budgets: list[Budget]
    shapes: dict[str, tuple[int, int]]  # or, by tower, a width and a depth

    @property
    def gated(self) -> str:
        """The name of its phase with gates."""
        return f"stage-{self.number}-gated"

    @property
    def pruned(self) -> str:
        return f"stage-{self.number}"


def sizes_of(model: DualEncoder) -> dict[str, TowerSize]:
    return {name: TowerSize(tower.config, model.config.embed_width) for name, tower in towers_of(model).items()}


def keep_fractions(options: ShrinkOptions) -> dict[tuple[str, ...], float]:
    """The fraction of parameters to keep, by the towers that share a budget."""
    by_tower = {name: getattr(options, f"{name}_keep") for name in TOWERS}
    fractions: dict[tuple[str, ...], float] = {(name,): keep for name, keep in by_tower.items() if keep is not None}
    rest = tuple(name for name in TOWERS if by_tower[name] is None and name != options.lock)
    if rest and options.keep is not None:
        fractions[rest] = options.keep
    return fractions


def plan_stages(options: ShrinkOptions, base: DualEncoder) -> list[Stage]:
    towers = towers_of(base)
    stages = []
    for number in range(1, options.stages + 1):
        progress = number / options.stages
        budgets = []
        for names, keep in keep_fractions(options).items():
            original = sum(count_parameters(towers[name]) for name in names)
            if keep < 1:
                budgets.append(Budget(names, round(original * (1 - progress * (1 - keep))), original))
        stages.append(Stage(number, budgets, _shapes(options, base, progress)))
    return stages


def with_schedule(options: ShrinkOptions, steps: int, strict: bool = True, is_timed: bool = False) -> ShrinkOptions:
    """The stages' lengths for a run of `steps`. Once fixed, a longer run only lengthens the last.

    The clock can only shorten what follows the last pruning, so a timed run leaves more room there.
    """
    stage_steps = options.stage_steps
    if stage_steps is None:
        stage_steps = steps // options.stages
        if is_timed:
            stage_steps -= stage_steps // 3
    last = steps - stage_steps * (options.stages - 1)
    lengths = [*[stage_steps] * (options.stages - 1), last]
    options = options.replace(stage_steps=stage_steps if options.stages > 1 else None)
    if options.has_gates:
        usual = min(min(lengths) // 2, last // (3 if is_timed else 2), _MOST_GATE_STEPS)
        options = options.replace(prune_step=options.prune_step or [max(1, usual)])
        fewest = min(options.prune_step)
        gate_lr = float(f"{max(_PAPERS_GATE_LR, min(1.0, _GATE_TRAVEL / fewest)):.2g}")
        options = options.with_defaults(ramp_steps=max(1, fewest // 3), gate_lr=gate_lr)
    gated = _gated_steps(options)
    is_overrun = any(length < with_gates for length, with_gates in zip(lengths, gated, strict=False))
    if strict and steps and (last <= gated[-1] or is_overrun):
        gates = f" after up to {max(gated):,} with gates" if options.has_gates else ""
        raise InputError(
            f"{steps:,} steps leave a stage none to train{gates}. Make the run longer, or lower --stages, "
            "--stage-steps or --prune-step."
        )
    return options


def _gated_steps(options: ShrinkOptions) -> list[int]:
    return options.prune_step if len(options.prune_step) > 1 else (options.prune_step or [0]) * options.stages


def phases_of(options: ShrinkOptions, stages: list[Stage], steps: int, warmup_steps: int) -> list[Phase]:
    """While gates are learned, the weights' learning rate rises. Each pruned model then gets a schedule of its own."""
    options = with_schedule(options, steps, strict=False)
    phases = []
    start = 0
    for stage, gated in zip(stages, _gated_steps(options), strict=True):
        stop = steps if stage is stages[-1] else min(steps, start + (options.stage_steps or 0))
        if gated:
            cut = min(stop, start + gated)
            phases.append(Phase(stage.gated, start, cut, cut - start, replaces_model=True))
            start = cut
        warmup = warmup_steps if stop - start == steps else min(warmup_steps, (stop - start) // 5)
        phases.append(Phase(stage.pruned, start, stop, warmup, replaces_model=True))
        start = stop
    return phases


def _shapes(options: ShrinkOptions, base: DualEncoder, progress: float) -> dict[str, tuple[int, int]]:
    shapes = {}
    for name, tower in towers_of(base).items():
        shape = tower.config.transformer
        whole = {"width": shape.width, "depth": len(shape.layers)}
        requested = {what: getattr(options, f"{name}_{what}") for what in whole}
        for what, count in requested.items():
            if (count or 0) > whole[what]:
                raise InputError(f"--{name}-{what} is at most {whole[what]}, which the {name} tower has now.")
        if any(requested.values()):
            cuts = {what: whole[what] - (requested[what] or whole[what]) for what in whole}
            width, depth = (round(whole[what] - progress * cuts[what]) for what in whole)
            shapes[name] = width, depth
    return shapes
