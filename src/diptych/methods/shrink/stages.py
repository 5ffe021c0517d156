"""The way from the starting model to the student: each stage's size, and its steps."""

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


def shares_of(options: ShrinkOptions) -> dict[tuple[str, ...], float]:
    """By the towers that share a budget."""
    own = {name: getattr(options, f"{name}_keep") for name in TOWERS}
    rest = tuple(name for name in TOWERS if own[name] is None and name != options.lock)
    shares: dict[tuple[str, ...], float] = {(name,): share for name, share in own.items() if share is not None}
    return shares | ({rest: options.keep} if rest and options.keep is not None else {})


def plan_stages(options: ShrinkOptions, start: DualEncoder) -> list[Stage]:
    towers, stages = towers_of(start), []
    for number in range(1, options.stages + 1):
        gone, budgets = number / options.stages, []
        for names, share in shares_of(options).items():
            original = sum(count_parameters(towers[name]) for name in names)
            budgets += [Budget(names, round(original * (1 - gone * (1 - share))), original)] * (share < 1)
        stages.append(Stage(number, budgets, _shapes(options, start, gone)))
    return stages


def with_schedule(options: ShrinkOptions, steps: int, strict: bool = True) -> ShrinkOptions:
    """The stages' lengths for a run of `steps`. Once fixed, a longer run only lengthens the last."""
    stage_steps = steps // options.stages if options.stage_steps is None else options.stage_steps
    last = steps - stage_steps * (options.stages - 1)
    lengths = [*[stage_steps] * (options.stages - 1), last]
    options = options.replace(stage_steps=stage_steps if options.stages > 1 else None)
    if options.has_gates:
        options = options.replace(prune_step=options.prune_step or [max(1, min(min(lengths) // 2, _MOST_GATE_STEPS))])
        fewest = min(options.prune_step)
        gate_lr = float(f"{max(_PAPERS_GATE_LR, min(1.0, _GATE_TRAVEL / fewest)):.2g}")
        options = options.with_defaults(ramp_steps=max(1, fewest // 3), gate_lr=gate_lr)
    gated = _gated_steps(options)
    if strict and steps and (last <= gated[-1] or any(map(int.__lt__, lengths, gated))):
        gates = f" after up to {max(gated):,} with gates" if options.has_gates else ""
        raise InputError(
            f"{steps:,} steps leave a stage none to train{gates}. Make the run longer, or lower --stages, "
            "--stage-steps or --prune-step."
        )
    return options


def _gated_steps(options: ShrinkOptions) -> list[int]:
    return options.prune_step if len(options.prune_step) > 1 else (options.prune_step or [0]) * options.stages


def phases_of(options: ShrinkOptions, stages: list[Stage], steps: int, warmup_steps: int) -> list[Phase]:
    """While gates are learned, the weights' rate rises. Each pruned model then gets a schedule of its own."""
    options, phases, start = with_schedule(options, steps, strict=False), [], 0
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


def _shapes(options: ShrinkOptions, start: DualEncoder, gone: float) -> dict[str, tuple[int, int]]:
    shapes = {}
    for name, tower in towers_of(start).items():
        shape = tower.config.transformer
        whole = {"width": shape.width, "depth": len(shape.layers)}
        requested = {what: getattr(options, f"{name}_{what}") for what in whole}
        for what, count in requested.items():
            if (count or 0) > whole[what]:
                raise InputError(f"--{name}-{what} is at most {whole[what]}, which the {name} tower has now.")
        if any(requested.values()):
            width, depth = (
                round(whole[what] - gone * (whole[what] - (requested[what] or whole[what]))) for what in whole
            )
            shapes[name] = width, depth
    return shapes
