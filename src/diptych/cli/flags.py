"""A config's fields as the flags of a command."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import Group, Parameter

from diptych.options import Options, flag

# In the order of `--help`, after the command's own flags.
SECTIONS = (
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
_GROUPS = {title: Group(title, sort_key=(1, place)) for place, title in enumerate(SECTIONS)}


def with_flags(options: type[Options]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return functools.partial(_flags_of, options)


def _flags_of(options: type[Options], command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's `**options` by a flag for each field.

    The command gets only the flags that were typed, so that they alone override a recipe. The config
    validates them later, as it does a recipe's and Python's.
    """
    own = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
    flags = []
    for name, field in options.model_fields.items():
        if not isinstance(field.json_schema_extra, dict):
            continue  # not in a section: a positional argument
        described = Parameter(
            name=flag(name),
            help=field.description,
            group=_GROUPS[str(field.json_schema_extra["section"])],
            show_default=bool(field.default),
        )
        annotation = Annotated[_plain(field.annotation), described]  # type: ignore[valid-type]
        flags.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
        )

    @functools.wraps(command)
    def flagged(*arguments: Any, **given: Any) -> None:
        command(*arguments, **given)

    del flagged.__wrapped__
    flagged.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    flagged.__annotations__ = {one.name: one.annotation for one in (*own, *flags)}
    return flagged


def _plain(annotation: Any) -> Any:
    """The type without pydantic's limits and validators."""

    def holder() -> None: ...

    holder.__annotations__ = {"value": annotation}
    return typing.get_type_hints(holder)["value"]
