"""`diptych demo`: fine-tune SigLIP on emoji and their names, and measure the gain on unseen concepts."""

import os
import time
from pathlib import Path
from typing import Any

from diptych import console
from diptych.commands.emoji.every_method import run_every_method
from diptych.commands.emoji.images import CREDIT, first_of, write_table
from diptych.commands.train import train_clip
from diptych.engine.config import MachineOptions
from diptych.errors import InputError
from diptych.files import write_atomically
from diptych.indexing.database import import_lancedb

TRAINING_IMAGES = 350
TEST_IMAGES = 200
_CREDIT_FILE = "CREDIT.txt"


def demo(out: str | os.PathLike[str] = "runs/demo", *, all: bool = False, **options: Any) -> dict[str, Any]:
    """Run the demo, and return what `diptych demo --json` prints.

    `options` are those of `train_clip`. With `all`, the other methods follow.
    """
    started = time.monotonic()
    if all:
        import_lancedb()  # A missing extra should not wait for the training.
    run = Path(out)
    data = run.with_name(f"{run.absolute().name}-data") if run.name else run.absolute().with_name("demo-data")
    credit = data / _CREDIT_FILE
    if data.exists() and not (credit.is_file() and "OpenMoji (openmoji.org)" in credit.read_text(encoding="utf-8")):
        raise InputError(f"The demo draws its images into {data}, which is in use. Give another --out.")
    console.note(f"Drawing {TRAINING_IMAGES + TEST_IMAGES} emoji into {data}. {CREDIT}")
    write_atomically(credit, f"{CREDIT}\n".encode())
    train = write_table(data, "train", TRAINING_IMAGES)
    test = write_table(data, "test", TEST_IMAGES)
    drawing_seconds = time.monotonic() - started
    # The demo keeps the last checkpoint, since a validation set would take a quarter of its time. The
    # defaults that it runs on were chosen with the emoji set's `val` concepts, never with its `test` ones.
    defaults: dict[str, Any] = {"out": run, "test": test, "group": "concept", "holdout": 0}
    result = train_clip(train, **defaults | options)
    result |= {"seconds": round(result["seconds"] + drawing_seconds, 1), "pictures": str(data)}
    if not all:
        return result
    machine = {name: options[name] for name in options.keys() & MachineOptions.model_fields}
    train_emoji = first_of("train", TRAINING_IMAGES)
    test_emoji = first_of("test", TEST_IMAGES)
    model = run if run.name else run.absolute()
    other_runs = data.with_name(f"{data.name.removesuffix('-data')}-all")
    result |= run_every_method(model, data, other_runs, train_emoji, test_emoji, machine)
    job_seconds = sum(job["result"]["seconds"] for job in result["jobs"])
    return result | {"seconds": round(result["seconds"] + job_seconds, 1)}
