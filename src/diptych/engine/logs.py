"""Metrics over time: `metrics.jsonl`, TensorBoard and, on request, Weights & Biases."""

import json
import math
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL.Image import Image

from diptych.console import printable
from diptych.data.sources.names import without_secrets
from diptych.engine.config import TrainOptions
from diptych.errors import require_extra
from diptych.files import text_path, write_atomically

METRICS_FILE = "metrics.jsonl"
_SECONDS_BETWEEN_PLOTS = 60


class MetricsLog:
    def __init__(self, folder: Path, resumed_at: int | None, options: TrainOptions) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Steps after the checkpoint are about to be run again.
        kept = [] if resumed_at is None else [row for row in read_metrics(folder) if row["step"] <= resumed_at]
        write_atomically(folder / METRICS_FILE, "".join(json.dumps(row) + "\n" for row in kept).encode())
        self._file = (folder / METRICS_FILE).open("a", encoding="utf-8")
        self._board: Any = SummaryWriter(
            text_path(folder) / "tensorboard", purge_step=0 if resumed_at is None else resumed_at + 1
        )
        self._wandb = None
        self._next_drawing = 0.0
        if options.wandb is not None:
            id_file = folder / "wandb" / "run-id"
            if resumed_at is None or not id_file.exists():
                write_atomically(id_file, uuid.uuid4().hex.encode())
            self._wandb = import_wandb().init(
                project=options.wandb,
                name=folder.name,
                id=id_file.read_text(encoding="ascii"),
                resume="allow",
                dir=folder,
                config=without_secrets(options.as_json()),
            )

    def write(self, step: int, kind: str, values: dict[str, float], **labels: str) -> None:
        """`kind` is `train` or `val`. JSON has no NaN, so a value that is not finite becomes null."""
        numbers = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._file.write(json.dumps({"step": step, "kind": kind, **labels, **numbers}) + "\n")
        self._file.flush()
        prefix = printable(labels.get("set", kind))
        tagged = {f"{prefix}/{name}": value for name, value in numbers.items() if value is not None}
        for tag, value in tagged.items():
            self._board.add_scalar(tag, value, step)
        if self._wandb is not None:
            self._wandb.log(tagged, step=step)

    def draw(self, step: int, plots: Callable[[], dict[str, Image]], is_due: bool) -> None:
        if not is_due and time.monotonic() < self._next_drawing:
            return
        self._next_drawing = time.monotonic() + _SECONDS_BETWEEN_PLOTS
        for name, plot in plots().items():
            self._board.add_image(name, np.asarray(plot), step, dataformats="HWC")
            if self._wandb is not None:
                self._wandb.log({name: import_wandb().Image(plot)}, step=step)

    def close(self) -> None:
        self._file.close()
        self._board.close()
        if self._wandb is not None:
            self._wandb.finish()


class SpeedWindow:
    """Speed and waiting over the steps since the last line of the log."""

    def __init__(self) -> None:
        self._steps: list[tuple[int, float, float]] = []

    def add(self, samples: int, seconds: float, waited: float) -> None:
        self._steps.append((samples, max(seconds, 1e-9), waited))

    def take(self) -> dict[str, float]:
        samples, seconds, waited = map(sum, zip(*self._steps, strict=True))
        self._steps.clear()
        return {"samples_per_second": samples / seconds, "data_wait_share": waited / seconds}


def import_wandb() -> ModuleType:
    # The user asked to send metrics to their project, not crash reports to its makers.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return require_extra("wandb", "wandb")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    if not (folder / METRICS_FILE).is_file():
        return []
    rows = []
    for line in (folder / METRICS_FILE).read_text(encoding="utf-8", errors="replace").splitlines():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue  # A kill can cut the last line short.
    return rows
