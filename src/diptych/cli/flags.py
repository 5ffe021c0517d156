"""A config's fields as the flags of a command."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from diptych.options import Options, flag

_COMMON = "Common"
# In the order of `--help` and the reference.
_SECTIONS = (
    _COMMON,
    "Run",
    "Address",
    "Limits",
    "Parameter search",
    "Several machines",
    "Text or image",
    "Searching",
    "Starting point",
    "Corpus",
    "From text to images",
    "Regions",
    "Pre-training",
    "Matching",
    "Answers and labels",
    "Adversarial training",
    "One question",
    "Size",
    "Length",
    "Evaluation",
    "Scoring",
    "Decoding",
    "Images in a reply",
    "Output",
    "Picking the student",
    "Distillation",
    "What is trained",
    "Objective",
    "Images and text",
    "Optimiser",
    "From scratch",
    "Reading data",
    "Machine",
    "Logs and checkpoints",
)
# `--help` shows the positional arguments, the common flags, the command's own flags (see `app.py`), then the rest.
_GROUPS = {title: Group(title, sort_key=(1 if title == _COMMON else 3, place)) for place, title in enumerate(_SECTIONS)}


def fields_by_section(options: type[Options]) -> dict[str, dict[str, FieldInfo]]:
    """The fields that are flags, in the order to show them. Each is in a single section, and none of those is empty."""
    sections: dict[str, dict[str, FieldInfo]] = {title: {} for title in _SECTIONS}
    sections[_COMMON] = {name: options.model_fields[name] for name in options.COMMON}
    for name, field in options.model_fields.items():
        # A field without a section is a positional argument.
        if isinstance(field.json_schema_extra, dict) and name not in options.COMMON:
            sections[str(field.json_schema_extra["section"])][name] = field
    return {title: fields for title, fields in sections.items() if fields}


def with_flags(options: type[Options]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return functools.partial(_flags_of, options)


def _flags_of(options: type[Options], command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's `**options` by a flag for each field.

    The command gets only the flags that were typed, so that they alone override a recipe. The config
    validates them later, as it does a recipe's and Python's.
    """
    declared = inspect.signature(command).parameters.values()
    parameters = [parameter for parameter in declared if parameter.kind != parameter.VAR_KEYWORD]
    for title, fields in fields_by_section(options).items():
        parameters += [_flag_parameter(name, field, _GROUPS[title]) for name, field in fields.items()]

    @functools.wraps(command)
    def flagged(*arguments: Any, **given: Any) -> None:
        command(*arguments, **given)

    del flagged.__wrapped__
    flagged.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flagged.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flagged


def _flag_parameter(name: str, field: FieldInfo, group: Group) -> inspect.Parameter:
    described = Parameter(name=flag(name), help=field.description, group=group, show_default=bool(field.default))
    annotation = Annotated[_plain(field.annotation), described]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


def _plain(annotation: Any) -> Any:
    """The type without pydantic's limits and validators."""

    def holder() -> None: ...

    holder.__annotations__ = {"value": annotation}
    return typing.get_type_hints(holder)["value"]
