"""How much a `shrink` run scores, calibrates and trains."""

import time
from collections.abc import Callable
from dataclasses import replace

from diptych.data.dataset import Dataset
from diptych.shared.contrastive.costs import Costs
from diptych.engine.config import LENGTHS
from diptych.engine.run_folder import RunRecord
from diptych.errors import InputError
from diptych.methods.shrink.budgeting import MOST_PICTURES, Times
from diptych.methods.shrink.config import DEFAULT_MINUTES, TOWERS, ShrinkOptions
from diptych.methods.shrink.defaults import choose_defaults, default_epochs
from diptych.methods.shrink.stages import plan_stages, with_schedule
from diptych.methods.shrink.base_models import Start
from diptych.methods.shrink.task import ShrinkTask
from diptych.models.runtime import Runtime
from diptych.distributed import current_team
from diptych.training import trainer as training
from diptych.training.splits import RunSets

_PICTURES_WITHOUT_A_TIME = 512
_PICTURES_FOR_THE_SCALE = 32
_LEAST_SHARE_FOR_TRAINING = 0.4
_PLANNED = 0.94  # of the time; a long job runs a little slower than a short measurement of it


def first_options(
    asked: ShrinkOptions, start: Start, sets: RunSets, runtime: Runtime, times: Callable[[], Times], started: float
) -> ShrinkOptions:
    """Every choice but the number of steps, unless that is 0."""
    if len({source.has_texts for source in sets.sources}) > 1:
        raise InputError("Some sources have captions or labels and others do not. Give sources of one kind.")
    team, options = (
        current_team(),
        choose_defaults(asked, start, sets.rows, sets.train.has_captions, sets.train.has_texts, runtime),
    )
    if start.teacher.width != start.config.embed_width and not all(one.has_texts for one in sets.scored):
        raise InputError(
            "Pictures alone are scored against the teacher's vectors, which have another width. Give --val."
        )
    options = options.replace(precision=runtime.precision, chunk_size=min(team.gather(options.chunk_size or 1)))
    # Only a run that goes by the clock may depend on the machine's speed.
    if asked.minutes is not None or _has_no_length(asked):
        measured, seconds = times(), _PLANNED * 60 * (asked.minutes or DEFAULT_MINUTES)
        options = _within(options, asked, start, sets, measured, seconds - max(team.gather(time.monotonic() - started)))
    return options.with_defaults(calibration=_PICTURES_WITHOUT_A_TIME) if options.has_one_shot else options


def scored_part(sets: RunSets, options: ShrinkOptions, only_prunes: bool) -> RunSets:
    """Of the held-out parts, as much as there is time for. Without training, validation only fits the label scale."""
    parts, most, notes = _held_out(sets, options), options.held_out_scored, list(sets.notes)
    capped = {id(part): part.capped(most) for part in parts}
    proof, val = capped.get(id(sets.proof), sets.proof), [capped.get(id(one), one) for one in sets.val]
    if proof is not sets.proof:
        notes.append(f"{most:,} of the {len(sets.proof.pictures):,} held-out pictures were scored (--held-out-scored).")
    if only_prunes and not options.val:
        val = [one.capped(_PICTURES_FOR_THE_SCALE) for one in val if one.has_texts]
    return replace(sets, val=val, proof=proof, notes=notes)


def with_length(
    asked: ShrinkOptions,
    task: ShrinkTask,
    costs: Callable[[], Costs],
    sets: RunSets,
    record: RunRecord | None,
    started: float,
) -> ShrinkOptions:
    def planned(length: ShrinkOptions) -> ShrinkOptions:
        return training.with_length(length, task, costs, sets, record, started, default_epochs(task.order.rows))

    if record is None and task.options.steps == 0:
        return with_schedule(planned(asked.replace(steps=0, minutes=None)), 0)
    options = planned(asked)
    if record is None and _has_no_length(asked):
        options = min(options, planned(asked.replace(minutes=DEFAULT_MINUTES)), key=lambda one: one.steps or 0)
    if record is None and asked.steps is None and not options.prune_step and options.stage_steps is None:
        # However short the time, each stage has a step, after one with gates.
        options = options.replace(steps=max(options.steps or 0, options.stages * (1 + options.has_gates)))
    return with_schedule(options, options.steps or 0)


def _within(
    options: ShrinkOptions, asked: ShrinkOptions, start: Start, sets: RunSets, times: Times, seconds: float
) -> ShrinkOptions:
    """A sample does more for least squares than for a gradient step, so training gets the time that is left over."""
    if parts := _held_out(sets, options):
        options = options.with_defaults(held_out_scored=times.pictures_to_score(parts, seconds))
    if not options.has_one_shot or options.calibration is not None:
        return options
    stages = plan_stages(options, start.encoder.model)
    # Pruning keeps what the towers know. Anything else has to be learned.
    trains = options.has_gates or asked.asks_for_training or len(start.from_teacher) < len(TOWERS)
    kept = min((budget.parameters / budget.original for budget in stages[-1].budgets), default=1)
    left = seconds - times.finishing - (1 + kept) * times.scoring(scored_part(sets, options, not trains).scored)
    # A handful of steps would only unsettle the fit.
    most = sum(times.pruning(options, stage, min(MOST_PICTURES, sets.rows)) for stage in stages)
    if not trains and most <= (1 - _LEAST_SHARE_FOR_TRAINING) * left:
        return options.replace(calibration=MOST_PICTURES)
    options = options.replace(calibration=times.pictures_to_prune(options, stages, left, trains))
    return options if trains else options.replace(steps=0, minutes=None)


def _held_out(sets: RunSets, options: ShrinkOptions) -> list[Dataset]:
    """The scored sets that the user has not named."""
    if options.val:
        return []
    return [
        *sets.val,
        *([] if options.test is not None or any(one is sets.proof for one in sets.val) else [sets.proof]),
    ]


def _has_no_length(asked: ShrinkOptions) -> bool:
    return all(getattr(asked, name) is None for name in LENGTHS)
