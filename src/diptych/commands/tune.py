"""`diptych tune`."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from diptych.engine.cluster import find_seat
from diptych.engine.config import TrainOptions
from diptych.engine.recipes import TUNE_TABLE, read_recipe
from diptych.errors import InputError, require_extra
from diptych.hpo.config import TuneOptions
from diptych.methods import METHODS
from diptych.options import as_list

Name = str | os.PathLike[str]


def tune(recipe: Name, data: Name | Sequence[Name] | None = None, *, out: Name, **options: Any) -> dict[str, Any]:
    """Search a recipe's space for the best hyperparameters. Returns what `diptych tune --json` prints.

    `data` replaces the recipe's. `options` are the command's flags, such as `trials`; they override its [tune] table.
    """
    started = time.monotonic()
    path = Path(recipe)
    flags = TuneOptions.parse(options).given()
    written, version = read_recipe(path)
    table = written.pop(TUNE_TABLE, None)
    if not isinstance(table, dict):
        raise InputError(f"{path} has no [tune] table. Add one with `method`, and the options to try as [tune.space].")
    space = table.pop("space", None)
    requested = TuneOptions.parse(TuneOptions.parse(table, f"[tune] of {path}").given() | flags)
    requested.require("it belongs to --storage", requested.storage, "study")
    if requested.method is None:
        raise InputError(f'Say what {path} trains: as method = "clip" (or another) under [tune], or with --method.')
    if requested.method not in METHODS:
        raise InputError(f"--method cannot be '{requested.method}'. Choose from: {', '.join(METHODS)}.")
    if not issubclass(METHODS[requested.method].options, TrainOptions):
        raise InputError(f"`diptych train {requested.method}` chooses its own hyperparameters. Run that instead.")
    if find_seat() is not None:
        raise InputError("Start each worker of a search by itself. For several GPUs, set `processes` in the recipe.")
    require_extra("optuna", "tune")
    from diptych.commands.trials import Plan, Trials
    from diptych.hpo.folder import SearchFolder
    from diptych.hpo.study import Study, explained_storage

    plan = Plan(requested.method, path, written, as_list(data), space, is_of_version_1=version == 1)
    common = json.loads(json.dumps(plan.in_common()))
    folder = SearchFolder(Path(out))
    with explained_storage(), closing(Study(folder, requested, plan.space, common)) as study:
        trials = Trials(plan, study, folder, requested)
        trials.run_all()
        return trials.result() | {"seconds": round(time.monotonic() - started, 1)}
