"""Learning rates over time."""

import math
from dataclasses import replace

from diptych.engine.config import TrainOptions
from diptych.engine.task import Phase, Schedule


def learning_rate(step: int, phase: Phase, options: TrainOptions, own: Schedule | None = None) -> float:
    if own is not None and own.warmup_steps is not None:
        phase = replace(phase, warmup_steps=own.warmup_steps)
    if own is not None and own.shape is not None:
        options = options.replace(schedule=own.shape)
    return (options.lr or 0.0) * lr_factor(step, phase, options)


def lr_factor(step: int, phase: Phase, options: TrainOptions) -> float:
    """The factor on the peak learning rate for the update that follows `step` finished steps. It is never zero."""
    done = step - phase.start
    length = phase.stop - phase.start
    warmup = min(phase.warmup_steps, length)
    if done < warmup:
        factor = options.warmup_start + (1 - options.warmup_start) * (done + 1) / warmup
    elif options.schedule == "step":
        drops = (done - warmup) // (options.decay_every or math.ceil((length - warmup) / 3))
        factor = max(options.decay_factor**drops, options.final_lr_share)
    elif options.schedule == "invsqrt":
        factor = max(math.sqrt(max(warmup, 1) / (done + 1)), options.final_lr_share)
    else:
        gone = (done - warmup) / (length - warmup)
        left = {"cosine": (1 + math.cos(math.pi * gone)) / 2, "linear": 1 - gone, "constant": 1.0}[options.schedule]
        factor = options.final_lr_share + (1 - options.final_lr_share) * left
    return phase.lr_share * factor
