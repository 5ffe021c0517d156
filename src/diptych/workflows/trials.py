"""The trials of a search: each is an ordinary run."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, Trial, TrialState

import diptych
from diptych import console
from diptych.data.table_files import delimited
from diptych.engine.config import TrainOptions
from diptych.engine.listening import Progress
from diptych.engine.recipes import as_written, laid_over
from diptych.engine.run_folder import RunFolder
from diptych.errors import InputError, LostProcessError, TrainingError, suggest
from diptych.evaluation.scores import headline_of
from diptych.files import write_atomically
from diptych.metrics.titles import is_lower_better
from diptych.tuning.config import TuneOptions
from diptych.tuning.folder import SearchFolder
from diptych.tuning.space import Space
from diptych.tuning.study import Study
from diptych.workflows.trainers import TRAINERS

_STATES = {"COMPLETE": "finished", "PRUNED": "stopped early", "FAIL": "failed"}
_MOST_REFUSALS_IN_A_ROW = 3


class _FellBehindError(Exception):
    pass


class _SearchError(InputError):
    """No other trial would fare better."""


class Plan:
    """A recipe with its space."""

    def __init__(self, method: str, path: Path, written: Mapping[str, Any], data: Sequence[str], space: object) -> None:
        self.method, self._path, self._kind = method, path, TRAINERS[method].options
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
        given = base.model_dump(mode="json", include=base.model_fields_set - exempt)
        spaces = {f"the space of {name}": own for name, own in self.space.described().items()}
        return given | spaces | {"method": self.method}

    @property
    def varies_inputs(self) -> bool:
        return any(name in self.space.options for name in (one.strip("_") for one in self._kind.SOURCES))

    def options(self, settings: Mapping[str, Any], run: RunFolder) -> TrainOptions:
        return laid_over(self._kind, as_written(self._kind, settings, self._path) | {"out": run.path}, self._base)


class Trials:
    def __init__(self, plan: Plan, study: Study, folder: SearchFolder, settings: TuneOptions) -> None:
        self._plan, self._study, self._folder, self._settings = plan, study, folder, settings
        self._refusals: list[InputError] = []  # in a row

    def run_all(self) -> None:
        while True:
            with self._study.next_trial() as trial:
                if trial is None:
                    return
                self._run(trial)
            self._tidy()
            if len(self._refusals) >= _MOST_REFUSALS_IN_A_ROW and self._best() is None:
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
        ours, run = self._folder.best, self._folder.run(best.number)
        places = {"model": str(ours.model), "recipe": str(ours.recipe), "report": str(ours.report)}
        return (run.result() or {}) | result | places

    def _run(self, trial: Trial) -> None:
        study, run, began = self._study, self._folder.run(trial.number), time.monotonic()
        settings = self._plan.space.settings(trial.params)
        if (twin := study.twin_of(trial)) is not None:
            value = twin.value if twin.state == TrialState.COMPLETE else None
            return study.end(trial, twin.state, value, note=f"The same as trial {twin.number}.", twin=True)
        console.note(
            f"\nTrial {trial.number}: {', '.join(f'{name} = {json.dumps(one)}' for name, one in settings.items())}"
        )
        facts: dict[str, Any] = {}

        def hear(progress: Progress) -> None:
            self._require_same_inputs(run)
            share = progress.step / progress.steps
            if math.isfinite(value := self._value(progress.scores)) and study.falls_behind(trial, share, value):
                raise _FellBehindError(f"Behind the median after step {progress.step:,} of {progress.steps:,}.")

        try:
            command = getattr(diptych, TRAINERS[self._plan.method].function)
            result = command(**self._plan.options(settings, run).given(), on_validation=hear)
            self._require_same_inputs(run)
            state, value = TrialState.COMPLETE, self._value(result["val"][0]["after"])
        except (_SearchError, LostProcessError):
            raise
        except (_FellBehindError, TrainingError, InputError) as error:
            state, value = TrialState.PRUNED if isinstance(error, _FellBehindError) else TrialState.FAIL, None
            facts = {"note": str(error)[:1000], "refused": isinstance(error, InputError)}
            console.note(f"Trial {trial.number} {_STATES[state.name]}: {error}")
            self._refusals = [*self._refusals, error] if isinstance(error, InputError) else []
        return study.end(trial, state, value, seconds=round(time.monotonic() - began, 1), **facts)

    def _value(self, scores: Mapping[str, float]) -> float:
        if (wanted := self._settings.metric) is not None and wanted not in scores:
            raise _SearchError(f"Validation has no '{wanted}'. It has: {', '.join(scores)}.{suggest(wanted, scores)}")
        if (name := self._study.agreed("score", wanted or headline_of(scores))) not in scores:
            raise InputError(f"This trial has no score '{name}', by which the others are compared.")
        return -scores[name] if is_lower_better(name) else scores[name]

    def _require_same_inputs(self, run: RunFolder) -> None:
        record = run.record()
        assert record is not None
        # Options such as a limit on rows change what is trained on, but never what is validated on.
        names = [name for name in record.inputs if name == "the validation data" or not self._plan.varies_inputs]
        agreed = self._study.agreed("inputs", {name: record.inputs[name] for name in names})
        if changed := [name for name in agreed if agreed[name] != record.inputs.get(name) and "training" not in name]:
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
            ended = [one.number for one in self._study.trials if one.state.is_finished() and self._study.is_here(one)]
            if (best := self._best(here=True)) is not None:
                self._folder.publish(best.number)
            for number in () if self._settings.keep_models else ended:
                if best is None or number != best.number:
                    self._folder.slim(number)
            rows = [
                {name: one for name, one in (row | row["settings"]).items() if name != "settings"}
                for row in self._rows()
            ]
            write_atomically(self._folder.table, delimited(rows, ","))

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
