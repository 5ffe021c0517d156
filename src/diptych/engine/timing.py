"""Measuring a task's steps without changing its weights, and choices that follow from a run's length."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

from diptych import console
from diptych.distributed import current_world
from diptych.engine.config import TrainOptions
from diptych.engine.optimizer import Optimizer
from diptych.engine.randomness import seeded
from diptych.engine.task import Task
from diptych.errors import first_line
from diptych.models.runtime import Runtime
from diptych.models.transformer import Transformer

DISK_BYTES_PER_SECOND = 300e6
_SECONDS_OF_TIMING = 1.0
_FRESH_STEPS = 12  # at most
_SECONDS_OF_FRESH_STEPS = 8.0  # at most
_LEAST_GAIN_FROM_COMPILING = 1.05


def fastest_of(tries: int, call: Callable[[], object]) -> float:
    """In seconds. The first try sets the libraries up."""
    return min(timeit.repeat(call, repeat=tries, number=1))


def seconds_per_call(call: Callable[[], object], runtime: Runtime) -> float:
    """The median of a second's worth of calls, or the time of one slow call."""
    times: list[float] = []
    while sum(times) < _SECONDS_OF_TIMING and len(times) < 15:
        began = time.monotonic()
        call()
        runtime.synchronize()
        times.append(max(current_world().gather(time.monotonic() - began)))  # so that all make as many calls
    return statistics.median(times)


def seconds_per_step(task: Task[Any], batch: Any, options: TrainOptions, runtime: Runtime) -> float:
    """Real steps at a learning rate of zero. The first is not timed: it allocates, compiles and fills the cache."""
    optimizer = Optimizer(task, options, runtime)
    with seeded(runtime.device, options.seed, "timing"):
        optimizer.step(batch, lr=0.0)
        return seconds_per_call(lambda: optimizer.step(batch, lr=0.0), runtime)


def seconds_per_fresh_step(task: Task[Any], batches: Iterator[Any], options: TrainOptions, runtime: Runtime) -> float:
    """The mean over different batches, their making included. One batch again and again would run much faster."""
    optimizer = Optimizer(task, options, runtime)
    times = list[float]()
    with seeded(runtime.device, options.seed, "timing"):
        while len(times) < 2 or (sum(times[1:]) < _SECONDS_OF_FRESH_STEPS and len(times) < _FRESH_STEPS):
            began = time.monotonic()
            optimizer.step(next(batches), lr=0.0)
            times.append(max(current_world().gather(time.monotonic() - began)))
    return statistics.mean(times[max(1, len(times) // 4) :])


def has_blocks(task: Task[Any]) -> bool:
    """Only those of our own transformer are compiled."""
    return any(isinstance(module, Transformer) for module in task.module.modules())


def try_compiling(task: Task[Any], batch: Any, options: TrainOptions, runtime: Runtime, must_pay: bool) -> bool:
    """Compile the task's blocks. They stay eager if that fails or, with `must_pay`, is no faster."""
    transformers = [module for module in task.module.modules() if isinstance(module, Transformer)]

    def switch(compiled: bool) -> None:
        for transformer in transformers:
            transformer.set_compiled(compiled)

    eager = seconds_per_step(task, batch, options, runtime) if must_pay else math.inf
    console.note("Compiling the blocks.")
    switch(True)
    try:
        compiled = seconds_per_step(task, batch, options, runtime)
    except Exception as error:  # Without a C++ compiler or Triton, for example.
        console.warn(f"torch.compile failed, so training goes on without it: {first_line(error)}")
        task.module.zero_grad()
        switch(False)
        return False
    pays = eager / compiled >= _LEAST_GAIN_FROM_COMPILING
    if must_pay:
        console.note(
            f"Compiled steps are {eager / compiled:.2f} times as fast, so they are {'' if pays else 'not '}used."
        )
    switch(pays)
    return pays


def default_intervals(steps: int, samples: int, validation_items: int) -> dict[str, int]:
    """Warm-up and logging for a run's length; validation as often as keeps it a small part of the work."""
    validations = min(10, max(1, samples // max(2 * validation_items, 1)))
    return {
        "warmup_steps": min(2000, max(1, steps // 10)),
        "log_every": min(100, max(1, steps // 500)),
        "val_every": max(1, math.ceil(steps / validations)),
    }
