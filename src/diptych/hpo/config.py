"""Options of `diptych tune`, which a recipe's [tune] table may also give. Imports no torch."""

from typing import Literal

from diptych.options import Options, section

_search, _workers = section("Parameter search"), section("Several machines")


class TuneOptions(Options):
    method: str | None = _search(None, "The method that the recipe trains: shrink, or a name after `diptych train`.")
    trials: int = _search(20, "In all, of every worker. Raise it to go on with a finished search.", ge=1, le=100_000)
    metric: str | None = _search(None, "The validation score that decides. Default: the one of a run's verdict.")
    sampler: Literal["tpe", "random"] = _search("tpe", "tpe learns from earlier trials.")
    early_stopping: bool = _search(True, "End a trial that falls behind the median of the finished ones.")
    seed: int = _search(0, "Seed of the sampler.", ge=0, lt=2**32)
    keep_models: bool = _search(False, "Keep every trial's model and checkpoints, not only the best's.")

    storage: str | None = _workers(None, "A database URL, such as postgresql://host/name. Default: a file in --out.")
    study: str = _workers("diptych", "The study's name in that database.", min_length=1, max_length=200)
