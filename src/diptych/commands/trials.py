"""The trials of a search: each is an ordinary run."""

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, Trial, TrialState

from diptych import console
from diptych.commands.train import train
from diptych.data.writers.tables import delimited
from diptych.engine.callbacks import Progress
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.config import TrainOptions
from diptych.engine.logs import read_metrics
from diptych.engine.recipes import as_written, laid_over
from diptych.engine.run_folder import RunFolder
from diptych.errors import InputError, LostProcessError, TrainingError, suggest
from diptych.evaluation.scores import headline_of
from diptych.files import discard, write_atomically
from diptych.hpo.config import TuneOptions
from diptych.hpo.folder import SearchFolder
from diptych.hpo.space import Space
from diptych.hpo.study import Study
from diptych.methods import METHODS
from diptych.metrics.titles import is_lower_better, titled

_STATES = {"COMPLETE": "finished", "PRUNED": "stopped early", "FAIL": "failed"}
_MOST_REFUSALS_IN_A_ROW = 3
_MOST_DEATHS = 2


class _FellBehindError(Exception):
    pass


class _SearchError(InputError):
    """No other trial would fare better."""


class Plan:
    """A recipe with its space."""

    def __init__(
        self,
        method: str,
        path: Path,
        written: Mapping[str, Any],
        data: Sequence[str],
        space: object,
        is_of_version_1: bool = False,
    ) -> None:
        self.method = method
        self._is_of_version_1 = is_of_version_1
        self._path = path
        self._options_class = METHODS[method].options
        self._base = as_written(self._options_class, written, path) | ({"data": list(data)} if data else {})
        self.space = Space(space, self._options_class, str(path))
        base = self._options_class.parse(self._base)
        base.require("a search writes its trials into its own --out", False, "out", "dry_run")
        if not base.data:
            raise InputError("Give the training data: after the recipe, or as `data` in it.")
        if base.holdout == 0 and not base.val:
            raise InputError("A search chooses on validation data, and `holdout = 0` leaves none.")

    def in_common(self) -> dict[str, Any]:
        """Files may lie elsewhere on another machine, so their content is compared when a trial has read them."""
        base = self._options_class.parse(self._base)
        exempt = {*self._options_class.SOURCES, *self._options_class.HOW_TO_RUN}
        given = base.as_json(include=base.model_fields_set - exempt)
        spaces = {f"the space of {name}": described for name, described in self.space.described().items()}
        return given | spaces | {"method": self.method}

    def options(self, hyperparameters: Mapping[str, Any], run: RunFolder, version: int) -> TrainOptions:
        """A search in format `version` 1 keeps its split, templates, model and method, so that its trials compare."""
        overrides = as_written(self._options_class, hyperparameters, self._path) | {"out": run.path}
        options = laid_over(self._options_class, overrides, self._base)
        return options.as_in_version_1() if version == 1 or self._is_of_version_1 else options


class Trials:
    def __init__(self, plan: Plan, study: Study, folder: SearchFolder, options: TuneOptions) -> None:
        self._plan = plan
        self._study = study
        self._folder = folder
        self._options = options
        self._refusals: list[InputError] = []  # in a row

    def run_all(self) -> None:
        agreed = self._study.agreed_on("score")
        if agreed is not None and self._options.metric not in (None, agreed):
            raise InputError(f"This search compares its trials by {agreed}. For another --metric, start a new one.")
        if self._plan.space.size <= self._options.trials:
            console.note(
                f"Each of the {self._plan.space.size} combinations is tried, so the sampler has nothing to draw."
            )
        while True:
            with self._study.next_trial() as trial:
                if trial is None:
                    return
                self._run(trial)
            self._tidy()
            if len(self._refusals) >= _MOST_REFUSALS_IN_A_ROW:
                raise self._refusals[-1]

    def result(self) -> dict[str, Any]:
        self._tidy()
        rows = self._rows()
        best = self._best()
        result = {"trials": rows, "metric": self._study.agreed_on("score"), "table": str(self._folder.table)}
        result["running"] = sum(row["state"] == "running" for row in rows)
        if best is None and result["running"]:
            return result | {"best": None}
        if best is None and self._refusals:
            raise self._refusals[-1]
        if best is None:
            raise TrainingError(f"No trial has finished. {self._folder.table} says why. The last: {rows[-1]['note']}")
        result["best"] = rows[best.number]
        if not self._study.is_here(best):
            return result | {"elsewhere": best.user_attrs["place"]}
        best_run = self._folder.best
        places = {"model": str(best_run.model), "recipe": str(best_run.recipe), "report": str(best_run.report)}
        return (best_run.result() or {}) | result | places

    def _run(self, trial: Trial) -> None:
        study = self._study
        run = self._folder.run(trial.number)
        started = time.monotonic()
        hyperparameters = self._plan.space.settings(trial.params)
        if (twin := study.twin_of(trial)) is not None:
            value = twin.value if twin.state == TrialState.COMPLETE else None
            return study.end(trial, twin.state, value, note=f"The same as trial {twin.number}.", twin=True)
        shown = ", ".join(f"{name} = {json.dumps(choice)}" for name, choice in hyperparameters.items())
        console.note(f"\nTrial {trial.number}: {shown}")
        facts: dict[str, Any] = {"kept": self._options.keep_models}
        options = None
        try:
            options = self._plan.options(hyperparameters, run, self._folder.version)
            with _counting_deaths(trial, run):
                value = self._train(trial, options, run)
            state = TrialState.COMPLETE
            self._refusals = []
        except (_SearchError, LostProcessError):
            raise
        except (_FellBehindError, TrainingError, InputError) as error:
            if isinstance(error, InputError):
                if Checkpoints(run.path, keep=0).steps():
                    raise  # Its options work, so its data is at fault. It goes on when that is mended.
                facts |= {"refused": True, "invalid": options is None}
                if options is not None:
                    self._refusals.append(error)
            state = TrialState.PRUNED if isinstance(error, _FellBehindError) else TrialState.FAIL
            value = None
            facts["note"] = str(error)[:1000]
            console.note(f"Trial {trial.number} {_STATES[state.name]}: {error}")
        return study.end(trial, state, value, seconds=round(time.monotonic() - started, 1), **facts)

    def _train(self, trial: Trial, options: TrainOptions, run: RunFolder) -> float:
        def on_validation(progress: Progress) -> None:
            self._require_same_data(run)
            fraction = progress.step / progress.steps
            value = self._value(progress.scores)
            if math.isfinite(value) and self._study.falls_behind(trial, fraction, value):
                raise _FellBehindError(f"Behind the median after step {progress.step:,} of {progress.steps:,}.")

        result = train(self._plan.method, **options.given(), on_validation=on_validation)
        self._require_same_data(run)
        if result.get("kept_baseline"):  # Then the result's score is not its own, and ties with other trials'.
            return max(self._value(row) for row in read_metrics(run.path) if row.get("set") == "val" and row["step"])
        return self._value(result["val"][0]["after"])

    def _value(self, scores: Mapping[str, float]) -> float:
        """The score to maximise."""
        wanted = self._options.metric
        if wanted is not None and wanted not in (known := titled(scores)):
            raise _SearchError(
                f"Validation has no score '{wanted}'. It has: {', '.join(known)}.{suggest(wanted, known)}"
            )
        name = self._study.agreed("score", wanted or headline_of(scores))
        if name not in scores:
            raise TrainingError(f"This trial has no score '{name}', by which the others are compared.")
        return -scores[name] if is_lower_better(name) else scores[name]

    def _require_same_data(self, run: RunFolder) -> None:
        record = run.record()
        assert record is not None
        varies_training_data = self._plan.space.options.keys() & {"sentences", "image_share"}
        names = ["the validation data", "the test data"]
        if not varies_training_data:
            names.append("the training data")
        agreed = self._study.agreed("inputs", {name: record.inputs[name] for name in names})
        if changed := [name for name in agreed if agreed[name] != record.inputs[name]]:
            discard(run.path)  # It must not be resumed with that data.
            raise _SearchError(f"Since the first trial, {changed[0]} has changed. Put it back, or start a new search.")

    def _best(self, here: bool = False) -> FrozenTrial | None:
        finished = [
            trial
            for trial in self._study.trials
            if trial.state == TrialState.COMPLETE
            and not trial.user_attrs.get("twin")
            and (self._study.is_here(trial) or not here)
        ]
        return max(finished, key=lambda trial: trial.value or 0.0, default=None)

    def _tidy(self) -> None:
        with self._folder.lock:
            # Listed first, so that a trial that ends meanwhile is left alone.
            ended = [trial for trial in self._study.trials if trial.state.is_finished() and self._study.is_here(trial)]
            if (best := self._best(here=True)) is not None:
                self._folder.publish(best.number)
            to_slim = [] if self._options.keep_models else ended
            for trial in to_slim:
                if not trial.user_attrs.get("kept") and (best is None or trial.number != best.number):
                    self._folder.slim(trial.number)
            rows = [
                {name: cell for name, cell in (row | row["settings"]).items() if name != "settings"}
                for row in self._rows()
            ]
            try:
                write_atomically(self._folder.table, delimited(rows, ","))
            except PermissionError:  # On Windows, while a spreadsheet has it open.
                console.warn(f"Cannot replace {self._folder.table}. If it is open, close it.")

    def _rows(self) -> list[dict[str, Any]]:
        sign = -1 if is_lower_better(self._study.agreed_on("score") or "") else 1
        return [
            {
                "trial": trial.number,
                "state": _STATES.get(trial.state.name, "running"),
                "score": None if trial.value is None else round(sign * trial.value, 4),
                "settings": self._plan.space.settings(trial.params),
                "seconds": trial.user_attrs.get("seconds"),
                "note": trial.user_attrs.get("note", ""),
            }
            for trial in self._study.trials
        ]


@contextmanager
def _counting_deaths(trial: Trial, run: RunFolder) -> Iterator[None]:
    """A trial that always runs out of memory would otherwise be resumed for ever."""
    step = Checkpoints(run.path, keep=0).progress().step
    deaths = [death_step for death_step in trial.user_attrs.get("deaths", []) if death_step == step]
    if len(deaths) >= _MOST_DEATHS:
        raise TrainingError(f"Its process has died {len(deaths)} times after step {step:,}.")
    trial.set_user_attr("deaths", [*deaths, step])
    try:
        yield
    except (KeyboardInterrupt, InputError, OSError):
        trial.set_user_attr("deaths", deaths)
        raise
