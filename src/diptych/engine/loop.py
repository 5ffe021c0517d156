"""The one training loop."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from diptych import console
from diptych.data.workers import map_ahead
from diptych.distributed import current_world
from diptych.engine.callbacks import Progress, current_callback
from diptych.engine.checkpoints import Checkpoint, Checkpoints, LoopState
from diptych.engine.config import TrainOptions
from diptych.engine.counting import count_step, stop_if_diverged
from diptych.engine.interrupts import deferred_interrupts
from diptych.engine.logs import MetricsLog, SpeedWindow
from diptych.engine.memory import ChunkMemoryError, too_large
from diptych.engine.optimizer import Optimizer, StepResult, WeightAverage
from diptych.engine.pacing import Pacer, with_stops
from diptych.engine.parallel import is_sharded, own_slice, slice_like
from diptych.engine.randomness import seeded
from diptych.engine.schedule import learning_rate
from diptych.engine.task import Phase, Task, trainable_parameters
from diptych.errors import DiptychError, InputError
from diptych.models.dual_encoder import Weights
from diptych.models.runtime import Runtime

_SECONDS_BETWEEN_SAVES = 300
_MANY_STEPS = 10**6


@dataclass(frozen=True)
class Validation:
    scores: dict[str, dict[str, float]]  # by the set's name
    goal: float  # higher is better
    summary: str
    collapse: str | None = None  # a description, if the model gives every input the same output
    plots: Mapping[str, Image] = field(default_factory=dict)


class Loop:
    """Trains a task under resolved options. Afterwards the task's module holds the chosen weights."""

    def __init__(
        self,
        task: Task[Any],
        options: TrainOptions,
        runtime: Runtime,
        folder: Path,
        validate: Callable[[int], Validation] | None,
        started: float,
        pacer: Pacer | None = None,
    ) -> None:
        """`validate` gets the step. With a `pacer`, `options.steps` changes as the run goes."""
        self.task = task
        self.options = options
        self.runtime = runtime
        self.folder = folder
        self.validate = validate
        self._pacer = pacer
        self._phases: list[Phase] = []
        self._last_save = time.monotonic()
        self.checkpoints = Checkpoints(folder, options.keep_checkpoints)
        self.state = LoopState()
        self._world = current_world()
        self._log: MetricsLog | None = None
        self._callback = current_callback()
        self._started = started  # by time.monotonic; moves back by the time of earlier sittings
        self._average: WeightAverage | None = None
        self._last_replacement = -1  # The run cannot stop early before its model has its last shape.
        self._trained_shapes: dict[str, torch.Size] = {}  # of what this phase or an earlier one trains

    def run(self, before: Validation | None = None, may_keep_start: bool = False) -> LoopState:
        """`before` is the baseline's validation, which a fresh run logs as step 0.

        With `may_keep_start` it is that of the module as it is now, which is chosen if every checkpoint is worse.
        """
        assert self.options.steps is not None and self.options.warmup_steps is not None
        if self._callback is not None and self.validate is None:
            raise InputError("on_validation would never be called: the run has no validation data. Give `val`.")
        start = _copy_of_trained(self.task) if may_keep_start and before is not None else {}
        resumed = self.checkpoints.latest()
        if resumed is not None:
            self.state = resumed.state
            self._started -= self.state.seconds
            console.note(f"Resuming after step {self.state.step:,} of {self.options.steps:,}.")
        if self._world.is_main:
            self._log = MetricsLog(self.folder, self.state.step if resumed else None, self.options)
        with closing(self._log) if self._log else nullcontext():
            if resumed is None and before is not None:
                self._log_validation(before)
            self._phases = self._planned_phases(self.options.steps, self.options.warmup_steps)
            if self._pacer is not None:
                self._pacer.start(self._phases, self.state.step, self._elapsed())
            self._run_phases(resumed)
        best = self.state.best_score
        if start and before is not None and best is not None and best < before.goal:
            self.state.best_step = 0
        self._load_chosen(start)
        return self.state

    def _planned_phases(self, steps: int, warmup_steps: int) -> list[Phase]:
        """A checkpoint's plan holds unless the run has been given another length."""
        plan = self.state.plan
        if not plan or plan[-1] != steps:
            self.state.plan = []
            return self.task.phases(steps, warmup_steps)
        phases = self.task.phases(steps, warmup_steps)
        if len(phases) < len(plan):  # A very short run has no closing phase, but this one began longer.
            phases = self.task.phases(_MANY_STEPS, warmup_steps)
        return with_stops(phases[: len(plan)], plan)

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _run_phases(self, resumed: Checkpoint | None) -> None:
        """A resumed run enters its finished phases too, so that the model has the shape that was saved."""
        state = self.state
        is_loaded = resumed is None
        self._last_replacement = max((phase.start for phase in self._phases if phase.replaces_model), default=-1)
        for number in range(len(self._phases)):
            phase = self._phases[number]  # The pacer may have moved it.
            if is_loaded and self._out_of_patience():
                break
            self._enter(phase)
            if resumed is not None and not is_loaded and state.step <= phase.stop:
                self._load(resumed.weights.items())
                is_loaded = True
            if state.step < phase.stop and not self._out_of_patience():
                is_replaced = phase.replaces_model and state.step == phase.start
                optimizer = self._start_optimizer(phase, None if is_replaced else resumed)
                resumed = None
                self._train(phase, optimizer)
                while state.step < self._phases[number].stop and not self._out_of_patience():
                    self.task.begin_phase(self._phases[number], state.step)
                    self._train(self._phases[number], optimizer)
                del optimizer  # Its moments would sit beside the next phase's.

    def _enter(self, phase: Phase) -> None:
        self.task.begin_phase(phase, self.state.step)
        if phase.replaces_model:
            self._trained_shapes = {}
            self._average = None
        before = self._trained_shapes
        trainable = trainable_parameters(self.task.module)
        self._trained_shapes = {
            name: parameter.shape
            for name, parameter in self.task.module.named_parameters()
            if name in trainable or name in before
        }
        if self._trained_shapes != before and self.state.step == phase.start:
            # Earlier checkpoints no longer describe this model, so none of them can be chosen.
            self.state.best_step = None
            self.state.best_score = None
            self.state.stale_validations = 0

    def _start_optimizer(self, phase: Phase, resumed: Checkpoint | None) -> Optimizer:
        optimizer = Optimizer(self.task, self.options, self.runtime)
        if resumed is not None and self.state.phase == phase.name:
            optimizer.restore(resumed.moments, self.state.scaler)
        if self.options.ema is not None:
            carried = self._average.weights if self._average else {}
            if resumed is not None:
                trained = optimizer.parameters.keys() & resumed.average.keys()
                carried = {name: slice_like(resumed.average[name], optimizer.parameters[name]) for name in trained}
            self._average = WeightAverage(optimizer.parameters, self.options.ema)
            for name, weight in self._average.weights.items():
                if name in carried and carried[name].shape == weight.shape:
                    weight.copy_(carried[name])
        self.state.phase = phase.name
        return optimizer

    def _train(self, phase: Phase, optimizer: Optimizer) -> None:
        """Until the phase ends, the run stops early, or the plan changes."""
        state = self.state
        assert self.options.steps is not None
        title = "Training" if phase.name == "main" else f"Training, {phase.name}"
        self.task.prepare(state.step, phase)  # This one may be long, and an interrupt has nothing to wait for yet.
        speed = SpeedWindow()
        with (
            console.progress(title, self.options.steps, "steps", state.step) as meter,
            closing(self._steps(phase, optimizer, speed, meter)) as results,
            deferred_interrupts() as interrupted,
        ):
            for result in results:
                count_step(state, result)
                if result.applied and self._average is not None:
                    self._average.update(state.step - state.skipped_steps)
                is_replanned = self._keep_pace()
                ends_phase = any(state.step == planned.stop for planned in self._phases)
                is_logged = state.step == 1 or state.step % (self.options.log_every or 1) == 0
                if ends_phase or is_logged or not result.applied:
                    self._log_step(result, speed, ends_phase)
                meter.advance(1, f"loss {result.values['loss']:.3f}")
                stop_if_diverged(state, self.options, self.runtime)
                self._validate_and_save(optimizer, ends_phase, interrupted.is_set)
                if is_replanned or self._out_of_patience():
                    return

    def _keep_pace(self) -> bool:
        """Returns whether the plan has changed."""
        pacer = self._pacer
        step = self.state.step
        if pacer is None or not any(self._world.gather(pacer.is_due(step, self._elapsed()))):
            return False
        phases = pacer.replanned(self._phases, step, self._elapsed())
        if phases == self._phases:
            return False
        self._phases = phases
        self.state.plan = [phase.stop for phase in phases]
        self.state.planned_minutes = pacer.minutes
        self.options = self.options.replace(steps=phases[-1].stop)
        return True

    def _validate_and_save(self, optimizer: Optimizer, ends_phase: bool, is_interrupted: Callable[[], bool]) -> None:
        options = self.options
        state = self.state
        is_last = state.step == options.steps
        validation = None
        if self.validate is not None and (is_last or (options.val_every and state.step % options.val_every == 0)):
            validation = self._validate(self.validate)
        calls_back = validation is not None and self._callback is not None
        # Clocks and signals differ between processes, and all must save together.
        own = time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES, is_interrupted()
        is_late, is_stopping = map(any, zip(*self._world.gather(own), strict=True))
        is_due = state.step % options.save_every == 0 if options.save_every else is_late
        is_best = state.best_step == state.step
        if is_due or ends_phase or is_best or is_stopping or calls_back or self._out_of_patience():
            self._save(optimizer)
            self._last_save = time.monotonic()
        if validation is not None and calls_back:
            self._world.on_main_process(partial(self._tell, validation))
        if is_stopping:
            raise KeyboardInterrupt

    def _steps(
        self, phase: Phase, optimizer: Optimizer, speed: SpeedWindow, meter: console.Meter
    ) -> Generator[StepResult, None, None]:
        """The phase's remaining steps. One that runs out of memory is tried again in smaller chunks."""
        options = self.options
        state = self.state
        while state.step < phase.stop:
            meter.pause()
            with self._saving_if_data_fails(optimizer, phase):
                steps = range(state.step, self.task.prepare(state.step, phase))
            meter.resume()
            loading = map_ahead(partial(self.task.batch, phase=phase), steps, int(options.workers != 0), ahead=1)
            with closing(loading) as batches:
                for step in steps:
                    began = time.monotonic()
                    with self._saving_if_data_fails(optimizer, phase):
                        batch = self._next_batch(batches)
                    waited = time.monotonic() - began
                    lr_under = partial(learning_rate, step, phase, options)
                    try:
                        with seeded(self.runtime.device, options.seed, "step", step, self._world.rank):
                            result = optimizer.step(batch, lr_under(), lr_under)
                    except ChunkMemoryError:
                        if self._world.size > 1:
                            raise  # The others are already waiting inside the pass.
                        self._shrink_chunks(batch, phase)
                        break
                    finally:
                        del batch
                    speed.add(result.samples, time.monotonic() - began, waited)
                    yield result

    def _next_batch(self, batches: Generator[Any, None, None]) -> Any:
        loaded: list[Any] = []
        self._world.on_all_ranks(lambda: loaded.append(next(batches)))
        return loaded[0]

    @contextmanager
    def _saving_if_data_fails(self, optimizer: Optimizer, phase: Phase) -> Iterator[None]:
        try:
            yield
        except (DiptychError, OSError):
            if self.state.step > phase.start:
                self._save(optimizer)
            raise

    def _shrink_chunks(self, batch: Any, phase: Phase) -> None:
        if (size := self.task.shrink_chunks(batch, phase)) is None:
            raise too_large()
        console.warn(f"Out of memory. Going on with --chunk-size {size}, which gives the same gradients.")

    def _validate(self, validate: Callable[[int], Validation]) -> Validation:
        began = time.monotonic()
        with self._average.applied() if self._average else nullcontext(), self.task.sharding.whole():
            validation = validate(self.state.step)
        if self._pacer is not None:
            self._pacer.validated(time.monotonic() - began)
        self._log_validation(validation)
        state = self.state
        best = self.state.best_score
        state.collapse = validation.collapse
        better = validation.collapse is None and (best is None or validation.goal > best)
        state.stale_validations = 0 if better else state.stale_validations + 1
        # On a tie the later one wins, since a small set is soon scored perfectly.
        if better or (validation.collapse is None and validation.goal == best):
            state.best_step = state.step
            state.best_score = validation.goal
        console.note(f"Step {state.step:,}: {validation.summary}" + (" (best)" if better else ""))
        if validation.collapse is not None:
            console.warn(f"At step {state.step:,}, {validation.collapse}.")
        return validation

    def _tell(self, validation: Validation) -> None:
        assert self._callback is not None and self.options.steps is not None
        step = self.state.step
        scores = dict(next(iter(validation.scores.values())))
        is_best = self.state.best_step == step
        checkpoint = self.checkpoints.path_of(step).absolute()
        self._callback(Progress(step, self.options.steps, scores, validation.goal, is_best, checkpoint))

    def _out_of_patience(self) -> bool:
        patience = self.options.patience
        state = self.state
        return patience is not None and state.step > self._last_replacement and state.stale_validations >= patience

    def _save(self, optimizer: Optimizer) -> None:
        moments, self.state.scaler = optimizer.state()
        self.state.seconds = time.monotonic() - self._started
        average = self._average.weights if self._average else {}
        weights = {name: own_slice(self.task.module.get_parameter(name)) for name in self._trained_shapes}
        self.checkpoints.save(Checkpoint(self.state, *map(self._own_to_write, (weights, moments, average))))

    def _own_to_write(self, tensors: Mapping[str, Tensor]) -> Weights:
        """The first process writes what all have in common."""
        return {
            name: tensor
            for name, tensor in tensors.items()
            if self._world.is_main
            or (tensor.ndim and is_sharded(self.task.module.get_parameter(name.partition("/")[0])))
        }

    @torch.no_grad()
    def _load_chosen(self, start: Weights) -> None:
        if self.state.chosen_step:
            self._load(self.checkpoints.load(self.state.chosen_step).chosen_weights())
        else:
            for name, weight in start.items():
                own_slice(self.task.module.get_parameter(name)).copy_(weight)
        self.state.seconds = time.monotonic() - self._started

    @torch.no_grad()
    def _load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            parameter = self.task.module.get_parameter(name)
            own_slice(parameter).copy_(slice_like(weight, parameter))

    def _log_step(self, result: StepResult, speed: SpeedWindow, ends_phase: bool) -> None:
        measured = speed.take() | {
            "samples": self.state.samples,
            "seconds": round(time.monotonic() - self._started, 3),
            "peak_memory_gb": self.runtime.peak_memory() / 1e9,
            "skipped_steps": self.state.skipped_steps,
            "skipped_rows": self.state.skipped_rows,
        }
        if self._log is not None:
            self._log.write(self.state.step, "train", result.values | measured, phase=self.state.phase)
            self._log.draw(self.state.step, self.task.plots, is_due=ends_phase)

    def _log_validation(self, validation: Validation) -> None:
        seconds = round(time.monotonic() - self._started, 3)
        for name, scores in validation.scores.items():
            if self._log is not None:
                self._log.write(self.state.step, "val", scores | {"seconds": seconds}, set=name)
        if self._log is not None and validation.plots:
            self._log.draw(self.state.step, lambda: dict(validation.plots), is_due=True)


def _copy_of_trained(task: Task[Any]) -> Weights:
    parameters = trainable_parameters(task.module)
    return {name: own_slice(parameter).detach().to("cpu", copy=True) for name, parameter in parameters.items()}
