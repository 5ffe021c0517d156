"""Options of `diptych tune`, which a recipe's [tune] table may also give. Imports no torch."""

from typing import Literal

from diptych.options import Options, section

_search = section("Parameter search")
_workers = section("Several machines")


class TuneOptions(Options):
    method: str | None = _search(
        None, "Method that the recipe trains: shrink, or a name that follows `diptych train`, such as clip."
    )
    trials: int = _search(
        20, "Total number of trials, across all workers. Raise it to continue a finished search.", ge=1, le=100_000
    )
    metric: str | None = _search(
        None, "Validation metric by which trials are compared. Default: the one that decides a run's verdict."
    )
    sampler: Literal["tpe", "random"] = _search(
        "tpe", "How each trial's values are drawn: tpe learns from earlier trials, and random does not."
    )
    early_stopping: bool = _search(
        True, "Stop a trial early when its validation score falls behind the median of the finished trials."
    )
    seed: int = _search(0, "Random seed of the sampler that draws each trial's values.", ge=0, lt=2**32)
    keep_models: bool = _search(False, "Keep the model and checkpoints of every trial, not only those of the best.")

    storage: str | None = _workers(
        None,
        "URL of the database through which workers share the search, such as postgresql://host/name. "
        "Default: a file in --out.",
    )
    study: str = _workers(
        "diptych", "Name of the Optuna study in the database that --storage names.", min_length=1, max_length=200
    )
