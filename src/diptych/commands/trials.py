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
from diptych.data.text.templates import from_version_1
from diptych.data.writers.tables import delimited
from diptych.engine.callbacks import Progress
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.config import TrainOptions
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
from diptych.models.config import SIGLIP
from diptych.shared.contrastive.config import DualOptions

_STATES = {"COMPLETE": "finished", "PRUNED": "stopped early", "FAIL": "failed"}
_MOST_REFUSALS_IN_A_ROW, _MOST_DEATHS = 3, 2


class _FellBehindError(Exception):
    pass


class _SearchError(InputError):
    """No other trial would fare better."""


class Plan:
    """A recipe with its space."""

    def __init__(self, method: str, path: Path, written: Mapping[str, Any], data: Sequence[str], space: object) -> None:
        self.method, self._path, self._kind = method, path, METHODS[method].options
        self._base = as_written(self._kind, written, path) | ({"data": list(data)} if data else {})
        self.space = Space(space, self._kind, str(path))
        base = self._kind.parse(self._base)
        base.require("a search writes its trials into its own --out", False, "out", "dry_run")
        if not base.data:
            raise InputError("Give the training data: after the recipe, or as `data` in it.")
        if base.holdout == 0 and not base.val:
            raise InputError("A search chooses on validation data, and `holdout = 0` leaves none.")

    def in_common(self) -> dict[str, Any]:
        """Files may lie elsewhere on another machine, so their content is compared when a trial has read them."""
        base, exempt = self._kind.parse(self._base), {*self._kind.SOURCES, *self._kind.HOW_TO_RUN}
        given = base.as_json(include=base.model_fields_set - exempt)
        spaces = {f"the space of {name}": own for name, own in self.space.described().items()}
        return given | spaces | {"method": self.method}

    def options(self, settings: Mapping[str, Any], run: RunFolder, version: int) -> TrainOptions:
        """A search in format `version` 1 keeps its split, templates and model, so that all its trials compare."""
        options = laid_over(self._kind, as_written(self._kind, settings, self._path) | {"out": run.path}, self._base)
        if version == 1 and isinstance(options, DualOptions):
            options = options.replace(templates=from_version_1(options.templates))
        if version == 1 and (option := options.open_model_option):
            options = options.replace(**{option: SIGLIP})
        return options.replace(split_version=1, label_level=1) if version == 1 else options


class Trials:
    def __init__(self, plan: Plan, study: Study, folder: SearchFolder, settings: TuneOptions) -> None:
        self._plan, self._study, self._folder, self._settings = plan, study, folder, settings
        self._refusals: list[InputError] = []  # in a row

    def run_all(self) -> None:
        settings, agreed = self._settings, self._study.agreed_on("score")
        if agreed is not None and settings.metric not in (None, agreed):
            raise InputError(f"This search compares its trials by {agreed}. For another --metric, start a new one.")
        if self._plan.space.size <= settings.trials:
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
        rows, best = self._rows(), self._best()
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
        ours = self._folder.best
        places = {"model": str(ours.model), "recipe": str(ours.recipe), "report": str(ours.report)}
        return (ours.result() or {}) | result | places

    def _run(self, trial: Trial) -> None:
        study, run, began = self._study, self._folder.run(trial.number), time.monotonic()
        settings = self._plan.space.settings(trial.params)
        if (twin := study.twin_of(trial)) is not None:
            value = twin.value if twin.state == TrialState.COMPLETE else None
            return study.end(trial, twin.state, value, note=f"The same as trial {twin.number}.", twin=True)
        shown = ", ".join(f"{name} = {json.dumps(one)}" for name, one in settings.items())
        console.note(f"\nTrial {trial.number}: {shown}")
        facts: dict[str, Any] = {"kept": self._settings.keep_models}
        options = None
        try:
            options = self._plan.options(settings, run, self._folder.version)
            with _counting_deaths(trial, run):
                state, value = TrialState.COMPLETE, self._train(trial, options, run)
            self._refusals = []
        except (_SearchError, LostProcessError):
            raise
        except (_FellBehindError, TrainingError, InputError) as error:
            if isinstance(error, InputError):
                if Checkpoints(run.path, keep=0).steps():
                    raise  # Its settings work, so its data is at fault. It goes on when that is mended.
                facts |= {"refused": True, "invalid": options is None}
                self._refusals += [error] * (options is not None)
            state, value = TrialState.PRUNED if isinstance(error, _FellBehindError) else TrialState.FAIL, None
            facts["note"] = str(error)[:1000]
            console.note(f"Trial {trial.number} {_STATES[state.name]}: {error}")
        return study.end(trial, state, value, seconds=round(time.monotonic() - began, 1), **facts)

    def _train(self, trial: Trial, options: TrainOptions, run: RunFolder) -> float:
        def hear(progress: Progress) -> None:
            self._require_same_data(run)
            share = progress.step / progress.steps
            if math.isfinite(value := self._value(progress.scores)) and self._study.falls_behind(trial, share, value):
                raise _FellBehindError(f"Behind the median after step {progress.step:,} of {progress.steps:,}.")

        result = train(self._plan.method, **options.given(), on_validation=hear)
        self._require_same_data(run)
        return self._value(result["val"][0]["after"])

    def _value(self, scores: Mapping[str, float]) -> float:
        if (wanted := self._settings.metric) is not None and wanted not in (known := titled(scores)):
            raise _SearchError(
                f"Validation has no score '{wanted}'. It has: {', '.join(known)}.{suggest(wanted, known)}"
            )
        if (name := self._study.agreed("score", wanted or headline_of(scores))) not in scores:
            raise TrainingError(f"This trial has no score '{name}', by which the others are compared.")
        return -scores[name] if is_lower_better(name) else scores[name]

    def _require_same_data(self, run: RunFolder) -> None:
        record = run.record()
        assert record is not None
        takes_a_part = self._plan.space.options.keys() & {"sentences", "image_share"}
        names = ["the validation data", "the test data", *["the training data"] * (not takes_a_part)]
        agreed = self._study.agreed("inputs", {name: record.inputs[name] for name in names})
        if changed := [name for name in agreed if agreed[name] != record.inputs[name]]:
            discard(run.path)  # It must not be resumed with that data.
            raise _SearchError(f"Since the first trial, {changed[0]} has changed. Put it back, or start a new search.")

    def _best(self, here: bool = False) -> FrozenTrial | None:
        finished = [
            one
            for one in self._study.trials
            if one.state == TrialState.COMPLETE
            and not one.user_attrs.get("twin")
            and (self._study.is_here(one) or not here)
        ]
        return max(finished, key=lambda one: one.value or 0.0, default=None)

    def _tidy(self) -> None:
        with self._folder.lock:
            # Listed first, so that a trial that ends meanwhile is left alone.
            ended = [one for one in self._study.trials if one.state.is_finished() and self._study.is_here(one)]
            if (best := self._best(here=True)) is not None:
                self._folder.publish(best.number)
            for one in () if self._settings.keep_models else ended:
                if not one.user_attrs.get("kept") and (best is None or one.number != best.number):
                    self._folder.slim(one.number)
            rows = [
                {name: one for name, one in (row | row["settings"]).items() if name != "settings"}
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
                "trial": one.number,
                "state": _STATES.get(one.state.name, "running"),
                "score": None if one.value is None else round(sign * one.value, 4),
                "settings": self._plan.space.settings(one.params),
                "seconds": one.user_attrs.get("seconds"),
                "note": one.user_attrs.get("note", ""),
            }
            for one in self._study.trials
        ]


@contextmanager
def _counting_deaths(trial: Trial, run: RunFolder) -> Iterator[None]:
    """A trial that always runs out of memory would otherwise be resumed for ever."""
    step = Checkpoints(run.path, keep=0).progress().step
    deaths = [one for one in trial.user_attrs.get("deaths", []) if one == step]
    if len(deaths) >= _MOST_DEATHS:
        raise TrainingError(f"Its process has died {len(deaths)} times after step {step:,}.")
    trial.set_user_attr("deaths", [*deaths, step])
    try:
        yield
    except (KeyboardInterrupt, InputError, OSError):
        trial.set_user_attr("deaths", deaths)
        raise
