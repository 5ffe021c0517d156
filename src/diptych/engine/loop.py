"""The one training loop."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from diptych import console
from diptych.data.workers import map_ahead
from diptych.engine.checkpoints import Checkpoint, Checkpoints, LoopState
from diptych.engine.config import TrainOptions
from diptych.engine.interrupts import deferred_interrupts
from diptych.engine.logs import MetricsLog, SpeedWindow
from diptych.engine.optimizer import Optimizer, StepResult, WeightAverage
from diptych.engine.randomness import seeded
from diptych.engine.schedule import rate_share
from diptych.engine.task import Phase, Task, trainable_parameters
from diptych.errors import TrainingError
from diptych.models.dual_encoder import Weights
from diptych.models.runtime import Runtime

_SECONDS_BETWEEN_SAVES = 300


@dataclass(frozen=True)
class Validation:
    scores: dict[str, dict[str, float]]  # by the set's name
    goal: float  # higher is better
    summary: str
    collapse: str | None = None  # a description, if the model gives every input the same output


class Loop:
    """Trains a task under resolved options. Afterwards the task's module holds the chosen weights."""

    def __init__(
        self,
        task: Task[Any],
        options: TrainOptions,
        runtime: Runtime,
        folder: Path,
        validate: Callable[[], Validation] | None,
        started: float,
    ) -> None:
        self.task, self.options, self.runtime, self.folder, self.validate = task, options, runtime, folder, validate
        self.checkpoints = Checkpoints(folder, options.keep_checkpoints)
        self.state = LoopState()
        self._started = started  # by time.monotonic; moves back by the time of earlier sittings
        self._average: WeightAverage | None = None
        self._trained_shapes: dict[str, torch.Size] = {}  # of what this phase or an earlier one trains

    def run(self, before: Validation | None = None) -> LoopState:
        """`before` is the starting model's validation, which a fresh run logs as step 0."""
        assert self.options.steps is not None and self.options.warmup_steps is not None
        resumed = self.checkpoints.latest()
        if resumed is not None:
            self.state = resumed.state
            self._started -= self.state.seconds
            console.note(f"Resuming after step {self.state.step:,} of {self.options.steps:,}.")
        with closing(MetricsLog(self.folder, self.state.step if resumed else None, self.options)) as self._log:
            if resumed is None and before is not None:
                self._log_validation(before)
            self._run_phases(self.task.phases(self.options.steps, self.options.warmup_steps), resumed)
        self._load_chosen()
        return self.state

    def _run_phases(self, phases: list[Phase], resumed: Checkpoint | None) -> None:
        """A resumed run enters its finished phases too, so that the model has the shape that was saved."""
        state, is_loaded = self.state, resumed is None
        for phase in phases:
            if is_loaded and self._out_of_patience():
                break
            self._enter(phase)
            if resumed is not None and not is_loaded and state.step <= phase.stop:
                self._load(resumed.weights)
                is_loaded = True
            if state.step < phase.stop and not self._out_of_patience():
                optimizer = self._start_optimizer(phase, resumed)
                resumed = None
                self._train(phase, optimizer)
                del optimizer  # Its moments would sit beside the next phase's.

    def _enter(self, phase: Phase) -> None:
        self.task.begin_phase(phase, self.state.step)
        before, trainable = self._trained_shapes, trainable_parameters(self.task.module)
        self._trained_shapes = {
            name: parameter.shape
            for name, parameter in self.task.module.named_parameters()
            if name in trainable or name in before
        }
        if self._trained_shapes != before and self.state.step == phase.start:
            # Earlier checkpoints no longer describe this model, so none of them can be chosen.
            self.state.best_step, self.state.best_score, self.state.stale_validations = None, None, 0

    def _start_optimizer(self, phase: Phase, resumed: Checkpoint | None) -> Optimizer:
        optimizer = Optimizer(self.task, self.options, self.runtime)
        if resumed is not None and self.state.phase == phase.name:
            optimizer.restore(resumed.moments, self.state.scaler)
        if self.options.ema is not None:
            carried = resumed.average if resumed is not None else self._average.weights if self._average else {}
            self._average = WeightAverage(optimizer.parameters, self.options.ema)
            for name, weight in self._average.weights.items():
                if name in carried and carried[name].shape == weight.shape:
                    weight.copy_(carried[name])
        self.state.phase = phase.name
        return optimizer

    def _train(self, phase: Phase, optimizer: Optimizer) -> None:
        options, state = self.options, self.state
        assert options.steps is not None and options.lr is not None
        steps = range(state.step, phase.stop)
        batches = map_ahead(partial(self.task.batch, phase=phase), steps, int(options.workers != 0), ahead=1)
        title = "Training" if phase.name == "main" else f"Training, {phase.name}"
        speed, last_save = SpeedWindow(), time.monotonic()
        with (
            closing(batches),
            deferred_interrupts() as interrupted,
            console.progress(title, options.steps, "steps", state.step) as meter,
        ):
            for step in steps:
                began = time.monotonic()
                batch = next(batches)
                waited = time.monotonic() - began
                with seeded(self.runtime.device, options.seed, "step", step):
                    result = optimizer.step(batch, options.lr * rate_share(step, phase, options))
                del batch
                speed.add(result.samples, time.monotonic() - began, waited)
                self._count(result)
                last = state.step == options.steps
                if last or state.step == 1 or not result.applied or state.step % (options.log_every or 1) == 0:
                    self._log_step(result, speed)
                meter.advance(1, f"loss {result.values['loss']:.3f}")
                self._stop_if_diverged()
                if self.validate is not None and (last or state.step % (options.val_every or options.steps) == 0):
                    self._validate(self.validate)
                finished = last or self._out_of_patience()
                due = time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES
                due = state.step % options.save_every == 0 if options.save_every else due
                if due or finished or state.best_step == state.step or interrupted.is_set():
                    self._save(optimizer)
                    last_save = time.monotonic()
                if interrupted.is_set():
                    raise KeyboardInterrupt
                if finished:
                    return

    def _count(self, result: StepResult) -> None:
        state = self.state
        state.step += 1
        state.samples += result.samples
        state.skipped_steps += not result.applied
        state.bad_in_a_row = 0 if result.applied else state.bad_in_a_row + 1
        if result.applied and self._average is not None:
            self._average.update(state.step - state.skipped_steps)

    def _stop_if_diverged(self) -> None:
        state = self.state
        if state.bad_in_a_row >= self.options.max_bad_steps or state.skipped_steps == self.options.steps:
            advice = "Lower --lr" + (", or use --precision bf16 or fp32" if self.runtime.precision == "fp16" else "")
            raise TrainingError(
                f"Training diverged: the loss or its gradient was not finite for {state.bad_in_a_row} steps in a "
                f"row, up to step {state.step}. {advice}, with a new --out."
            )

    def _validate(self, validate: Callable[[], Validation]) -> None:
        with self._average.applied() if self._average else nullcontext():
            validation = validate()
        self._log_validation(validation)
        state, best = self.state, self.state.best_score
        state.collapse = validation.collapse
        better = validation.collapse is None and (best is None or validation.goal > best)
        state.stale_validations = 0 if better else state.stale_validations + 1
        # On a tie the later one wins, since a small set is soon scored perfectly.
        if better or (validation.collapse is None and validation.goal == best):
            state.best_step, state.best_score = state.step, validation.goal
        console.note(f"Step {state.step:,}: {validation.summary}" + (" (best)" if better else ""))
        if validation.collapse is not None:
            console.warn(f"At step {state.step:,}, {validation.collapse}.")

    def _out_of_patience(self) -> bool:
        return self.options.patience is not None and self.state.stale_validations >= self.options.patience

    def _save(self, optimizer: Optimizer) -> None:
        moments, self.state.scaler = optimizer.state()
        self.state.seconds = time.monotonic() - self._started
        average = self._average.weights if self._average else {}
        weights: Weights = {name: self.task.module.get_parameter(name) for name in self._trained_shapes}
        self.checkpoints.save(Checkpoint(self.state, weights, moments, average))

    def _load_chosen(self) -> None:
        chosen = self.checkpoints.load(self.state.best_step or self.state.step)
        self._load(chosen.weights | chosen.average)
        self.state.seconds = time.monotonic() - self._started

    @torch.no_grad()
    def _load(self, weights: Weights) -> None:
        for name, weight in weights.items():
            self.task.module.get_parameter(name).copy_(weight)

    def _log_step(self, result: StepResult, speed: SpeedWindow) -> None:
        measured = speed.take() | {
            "samples": self.state.samples,
            "seconds": round(time.monotonic() - self._started, 3),
            "peak_memory_gb": self.runtime.peak_memory() / 1e9,
            "skipped_steps": self.state.skipped_steps,
        }
        self._log.write(self.state.step, "train", result.values | measured, phase=self.state.phase)

    def _log_validation(self, validation: Validation) -> None:
        seconds = round(time.monotonic() - self._started, 3)
        for name, scores in validation.scores.items():
            self._log.write(self.state.step, "val", scores | {"seconds": seconds}, set=name)
