"""A search space: for each option a list of choices, or a range."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from diptych.engine.config import TrainOptions
from diptych.errors import InputError, suggest
from diptych.options import option_name

if TYPE_CHECKING:
    from optuna import Trial

# Trials can only be compared on the same validation data.
_FIXED = """data out val test watch holdout split_version group images dry_run task protocol shortlist templates
text_only label_level""".split()
_FORM = "a list of choices, or a range such as {low = 1e-5, high = 1e-3, log = true}"


class Range(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    low: float
    high: float
    log: bool = False
    step: float | None = None
    is_whole: bool


class Space:
    def __init__(self, written: object, kind: type[TrainOptions], place: str) -> None:
        if not isinstance(written, dict) or not written:
            raise InputError(f"{place} has no search space. Under [tune.space], give each option {_FORM}.")
        fields = {option_name(name): field.annotation for name, field in kind.model_fields.items()}
        self.options: dict[str, Range | list[Any]] = {}
        for key, given in written.items():
            name = option_name(str(key))
            if name not in fields:
                raise InputError(f"Unknown option '{key}' in the space of {place}.{suggest(name, fields)}")
            if name in self.options:
                raise InputError(f"The option '{name}' is given twice in the space of {place}. Keep one.")
            if name in _FIXED or name.endswith("_column") or name in kind.HOW_TO_RUN - {"val_every"}:
                raise InputError(f"'{name}' cannot be searched: it changes what is scored, or no score at all.")
            searched: Range | list[Any]
            if isinstance(given, list) and given:
                values = given
                searched = list({_label(choice): choice for choice in given}.values())
            else:
                types = (fields[name], *get_args(fields[name]))
                searched = _range(given, name, is_whole=int in types and float not in types)
                values = [searched.low, searched.high]
            for value in values:
                kind.parse({name: value}, f"the space of {place}")
            self.options[name] = searched

    def described(self) -> dict[str, Any]:
        return {
            name: domain if isinstance(domain, list) else domain.model_dump() for name, domain in self.options.items()
        }

    @property
    def size(self) -> float:
        return math.prod(len(domain) if isinstance(domain, list) else math.inf for domain in self.options.values())

    def grid(self) -> Iterator[dict[str, Any]]:
        """Every combination, as Optuna's parameters. There must be no range."""
        labels = [list(map(_label, domain)) for domain in self.options.values()]
        return (dict(zip(self.options, chosen, strict=True)) for chosen in itertools.product(*labels))

    def draw(self, trial: "Trial") -> None:
        for name, domain in self.options.items():
            if isinstance(domain, list):
                trial.suggest_categorical(name, list(map(_label, domain)))
            elif domain.is_whole:
                trial.suggest_int(name, int(domain.low), int(domain.high), step=int(domain.step or 1), log=domain.log)
            else:
                trial.suggest_float(name, domain.low, domain.high, step=domain.step, log=domain.log)

    def settings(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            # Steps of 0.1 would otherwise give 0.30000000000000004.
            return json.loads(value) if isinstance(value, str) else type(value)(f"{value:.12g}")

        return {name: plain(parameters[name]) for name in self.options if name in parameters}


def _label(choice: object) -> str:
    """Optuna stores only plain values, and a choice may be a list."""
    return json.dumps(choice, default=str)


def _range(written: object, name: str, is_whole: bool) -> Range:
    try:
        span = Range.model_validate({"is_whole": is_whole, **written} if isinstance(written, dict) else None)
    except ValidationError as error:
        raise InputError(f"The space of '{name}' must be {_FORM}.") from error
    for is_wrong, cause in (
        (span.low >= span.high, "low must be below high"),
        (span.log and span.low <= 0, "a log range must lie above 0"),
        (span.log and span.step is not None, "a log range has no step"),
        (span.step is not None and (span.step <= 0 or (is_whole and span.step % 1)), "its step does not fit"),
    ):
        if is_wrong:
            raise InputError(f"In the range of '{name}', {cause}.")
    return span
