"""The Optuna study: which trial comes next, which fall behind, and how each has ended."""

import json
import platform
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import optuna
import sqlalchemy
from filelock import BaseFileLock, Timeout
from optuna.trial import FrozenTrial, Trial, TrialState

from diptych.errors import InputError, first_line
from diptych.files import check_version, digest, text_path
from diptych.hpo.config import TuneOptions
from diptych.hpo.folder import FORMAT_VERSION, SearchFolder
from diptych.hpo.space import Space

_MARK = "diptych"
_RANDOM_TRIALS = 5
_TRIALS_BEFORE_STOPPING = 3
_TENTHS_BEFORE_STOPPING = 2
_TRIES_TO_CONNECT = 4
_SCORED = (TrialState.COMPLETE, TrialState.PRUNED)
_ATTRIBUTES = sqlalchemy.table("study_user_attributes", *map(sqlalchemy.column, ("study_id", "key", "value_json")))


class Study:
    """Higher values are better."""

    def __init__(self, folder: SearchFolder, options: TuneOptions, space: Space, settings: Mapping[str, Any]) -> None:
        """`settings` are what all trials have in common."""
        self._folder = folder
        self._options = options
        self._space = space
        self._settings = settings
        self._refused: set[int] = set()  # by this worker
        self._settings_key = digest(json.dumps(settings, sort_keys=True))
        pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_STOPPING, _TENTHS_BEFORE_STOPPING)
        with folder.lock:
            self._storage = _connect(options.storage, folder)
            self._study = optuna.create_study(
                storage=self._storage,
                study_name=options.study,
                direction="maximize",
                load_if_exists=True,
                pruner=pruner,
            )
            self._id = self._storage.get_study_id_from_name(options.study)
            self._adopt_settings()
            folder.belong_to(self.agreed("id", uuid.uuid4().hex))

    def close(self) -> None:
        self._storage.remove_session()
        self._storage.engine.dispose()

    @property
    def trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def agreed(self, name: str, value: Any) -> Any:
        """The first worker's value."""
        if name not in self._study.user_attrs:
            # Optuna's setter would replace what another worker has written since. The table's unique key refuses that.
            row = _ATTRIBUTES.insert().values(study_id=self._id, key=name, value_json=json.dumps(value))
            with suppress(sqlalchemy.exc.IntegrityError), self._storage.engine.begin() as connection:
                connection.execute(row)
        return self._study.user_attrs[name]

    def agreed_on(self, name: str) -> Any:
        return self._study.user_attrs.get(name)

    def is_here(self, trial: FrozenTrial) -> bool:
        return bool(trial.user_attrs.get("folder") == self._folder.id)

    @contextmanager
    def next_trial(self) -> Iterator[Trial | None]:
        """One that was interrupted, or a new one, or None when there are enough."""
        with self._folder.lock:
            self._adopt_settings()  # A worker with another recipe may have started meanwhile.
            trial, lock = self._interrupted() or self._new() or (None, None)
        try:
            yield trial
        finally:
            if lock is not None:
                lock.release()

    def twin_of(self, trial: Trial) -> FrozenTrial | None:
        return next((other for other in self.trials if other.state in _SCORED and other.params == trial.params), None)

    def falls_behind(self, trial: Trial, fraction_done: float, value: float) -> bool:
        """Trials differ in length, so they are compared at each tenth of it."""
        reported = self.trials[trial.number].intermediate_values
        for tenth in range(max(reported, default=0) + 1, int(10 * fraction_done + 1e-9) + 1):
            trial.report(value, tenth)
        return self._options.early_stopping and fraction_done < 1 and trial.should_prune()

    def end(self, trial: Trial, state: TrialState, value: float | None = None, **facts: Any) -> None:
        for name, fact in facts.items():
            trial.set_user_attr(name, fact)
        if facts.get("invalid"):
            trial.set_user_attr("invalid", self._settings_key)
        if facts.get("refused"):
            self._refused.add(trial.number)
        self._study.tell(trial, value, state)

    def _adopt_settings(self) -> None:
        """A recipe can be mended until a trial has a score."""
        # Workers mark a study before they add a trial, so the trials are read first.
        if self.trials and self.agreed_on(_MARK) is None:
            raise InputError(f"The study '{self._options.study}' is not one of Diptych's. Give another --study.")
        mark = {"format_version": FORMAT_VERSION, "settings": self._settings}
        earlier = self.agreed(_MARK, mark)
        check_version(earlier.get("format_version"), FORMAT_VERSION, self._folder.path)
        had = earlier["settings"]
        settings = self._settings
        differing = sorted(name for name in {*had, *settings} if had.get(name) != settings.get(name))
        if differing and any(not trial.user_attrs.get("refused") for trial in self.trials):
            changes = (
                f"{name} was {had.get(name, 'not given')} and is now {settings.get(name, 'not given')}"
                for name in differing
            )
            raise InputError(f"This is a different search: {'; '.join(changes)}. Give a new --out, or a new --study.")
        if differing:
            self._study.set_user_attr(_MARK, mark)

    def _interrupted(self) -> tuple[Trial, BaseFileLock] | None:
        for trial in self.trials:
            if trial.state == TrialState.RUNNING and self.is_here(trial):
                with suppress(Timeout):
                    lock = self._folder.trial_lock(trial.number)
                    lock.acquire(timeout=0)
                    if self.trials[trial.number].state != TrialState.RUNNING:  # It has ended just now.
                        lock.release()
                        continue
                    return self._drawn(trial.number), lock
        return None

    def _new(self) -> tuple[Trial, BaseFileLock] | None:
        # Trials that bad input has ended do not count in a later sitting, since the input may have been mended.
        counted = [
            earlier
            for earlier in self.trials
            if not earlier.user_attrs.get("refused")
            or earlier.number in self._refused
            or earlier.user_attrs.get("invalid") == self._settings_key
        ]
        if len(counted) >= self._options.trials:
            return None
        fixed = None
        if self._space.size <= self._options.trials:
            taken = [earlier.params for earlier in counted]
            fixed = next((params for params in self._space.grid() if params not in taken), None)
            if fixed is None:
                return None
        trial = self._study.ask()
        lock = self._folder.trial_lock(trial.number)
        lock.acquire()
        trial.set_user_attr("folder", self._folder.id)
        trial.set_user_attr("place", f"{platform.node()}:{self._folder.run(trial.number).path.absolute()}")
        return self._drawn(trial.number, fixed), lock

    def _drawn(self, number: int, fixed: dict[str, Any] | None = None) -> Trial:
        """With a seed for each trial, workers draw apart, and a resumed search draws as an unbroken one."""
        seed = int(digest(str(self._options.seed), str(number))[:8], 16)
        samplers = optuna.samplers
        sampler: optuna.samplers.BaseSampler = samplers.RandomSampler(seed)
        if self._options.sampler == "tpe":
            sampler = samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
        self._study.sampler = sampler if fixed is None else samplers.PartialFixedSampler(fixed, sampler)
        trial = Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(self._id, number))
        self._space.draw(trial)  # What it has drawn before stays.
        return trial


@contextmanager
def explained_storage() -> Iterator[None]:
    """Optuna's own messages would come between ours. A URL is never repeated, since it may hold a password."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        cause = first_line(getattr(error, "orig", None) or error.__cause__ or error)
        raise InputError(f"Cannot use the study's database: {cause}. The same command resumes the search.") from error
    finally:
        optuna.logging.set_verbosity(verbosity)


def _connect(url: str | None, folder: SearchFolder) -> optuna.storages.RDBStorage:
    if url is not None and "://" not in url:
        raise InputError("--storage is a URL, such as postgresql://user@host/name or sqlite:///study.db.")
    url = url or sqlalchemy.URL.create("sqlite", database=str(text_path(folder.database).absolute())).render_as_string()
    waiting = {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {"pool_pre_ping": True}
    for left in reversed(range(_TRIES_TO_CONNECT)):
        try:
            return optuna.storages.RDBStorage(url, engine_kwargs=waiting)
        except ValueError:
            raise InputError("--storage is not a valid URL. Its form is postgresql://user@host:5432/name.") from None
        except ImportError as error:
            driver = getattr(error.__cause__, "name", None) or error.name
            raise InputError(f"This --storage needs its driver. Run: pip install {driver}") from error
        except (sqlalchemy.exc.DBAPIError, RuntimeError, AssertionError) as error:
            if not left:
                raise sqlalchemy.exc.SQLAlchemyError(first_line(getattr(error, "orig", error))) from None
            time.sleep(0.5)  # Another worker may be making the tables.
    raise AssertionError
