"""What the trainer gives a method to work with."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from diptych.engine.config import RunOptions, TrainOptions
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.engine.randomness import seeded
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.engine.stages import kept_start
from diptych.models.runtime import Runtime
from diptych.training.loading import LoadSettings, ModelOpener

Parts = TypeVar("Parts")
_INITIAL_CARD = "# A model before its training\n"


@dataclass(frozen=True)
class Run:
    requested: RunOptions
    folder: RunFolder
    record: RunRecord | None  # of an earlier sitting
    runtime: Runtime
    models: ModelOpener
    started: float  # by time.monotonic

    @property
    def elapsed(self) -> float:
        """The seconds of this sitting."""
        return time.monotonic() - self.started

    @property
    def seconds_left(self) -> float | None:
        """Of --minutes. Nothing but this may make a method's choices depend on the machine's speed."""
        minutes = self.requested.minutes if isinstance(self.requested, TrainOptions) else None
        return None if minutes is None else 60 * minutes - self.elapsed

    @property
    def limits_data(self) -> bool:
        """Whether fixed limits keep the run short: it is on a CPU, and was given no length."""
        has_length = isinstance(self.requested, TrainOptions) and self.requested.has_length
        return self.runtime.device.type == "cpu" and not has_length

    def frozen_encoder(self, name: str) -> FrozenEncoder:
        settings = LoadSettings(self.runtime, self.requested.workers)
        return self.models.frozen_encoder(name, settings, is_cached=self.requested.feature_cache)

    def initial_model(
        self,
        options: RunOptions,
        build: Callable[[], Parts],
        save: Callable[[Path, Parts, str], None],
        read: Callable[[Path], Parts],
    ) -> Parts:
        """Built once under the run's seed, and kept in its folder, since checkpoints hold only trained weights."""

        def seeded_build() -> Parts:
            with seeded(torch.device("cpu"), options.seed, "weights"):
                return build()

        if options.dry_run:
            return seeded_build()
        return read(kept_start(self.folder, lambda draft: save(draft, seeded_build(), _INITIAL_CARD)))
