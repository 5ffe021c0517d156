"""The base of the typed configs that stand behind flags, recipes and Python arguments."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from diptych.errors import IdleOptionError, InputError, suggest


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: Any) -> Any:
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    return [_as_text(item) for item in items]


# Strings that may name files, so Python callers may pass paths. `Names` also takes a single value for a list.
Name = Annotated[str, BeforeValidator(_as_text)]
Names = Annotated[list[str], BeforeValidator(as_list)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    # The fields that `--help` and the reference show first, in this order, instead of in their own sections.
    COMMON: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "") -> Self:
        """Validate options whose keys are spelled as in Python, in a recipe or as a flag."""
        place = f" in {where}" if where else ""
        fields = {option_name(name): name for name in cls.model_fields}
        named = {}
        for key, value in values.items():
            name = option_name(str(key))
            if name not in fields:
                raise InputError(f"Unknown option '{key}'{place}.{suggest(name, fields)}")
            if fields[name] in named:
                raise InputError(f"The option '{name}' is given twice{place}. Keep one.")
            # pydantic would take True for 1, and YAML reads "yes" and "on" as True.
            if isinstance(value, bool) and cls.model_fields[fields[name]].annotation not in (bool, bool | None):
                raise InputError(f"{flag(name)}{place} cannot be {value}: it is not a switch.")
            named[fields[name]] = value
        try:
            return cls.model_validate(named)
        except ValidationError as error:
            raise InputError(describe_invalid(error, place)) from error

    def given(self) -> dict[str, Any]:
        """The options that were passed, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def as_json(self, **selection: Any) -> dict[str, Any]:
        """In JSON's types. pydantic's own way refuses a file's name that is not UTF-8."""
        return json.loads(json.dumps(self.model_dump(**selection), default=os.fspath))

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def with_defaults(self, **defaults: Any) -> Self:
        """Fill in those of `defaults` that are still left to an automatic choice."""
        return self.replace(**{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def require(self, reason: str, condition: object, *names: str) -> None:
        """Refuse options that would do nothing unless `condition` holds."""
        if condition:
            return
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise IdleOptionError(f"{flag(name)} would have no effect: {reason}.")


def section(title: str) -> Callable[..., Any]:
    """A maker of fields that `--help` and the reference list under one heading."""

    def field(default: Any, description: str, **limits: Any) -> Any:
        return Field(default, description=description, json_schema_extra={"section": title}, **limits)

    return field


def option_name(field: str) -> str:
    """A field's name in a recipe: `from_` is `from`."""
    return field.replace("-", "_").strip("_")


def flag(field: str) -> str:
    return "--" + option_name(field).replace("_", "-")


def describe_invalid(error: ValidationError, place: str = "") -> str:
    problems = error.errors()
    first = problems[0]
    # A union reports one problem for each of its members.
    reasons = [problem["msg"] for problem in problems if problem["loc"][:1] == first["loc"][:1]]
    expected = " or ".join(
        dict.fromkeys(reason.removeprefix("Input should be ").removeprefix("Value error, ") for reason in reasons)
    )
    verb = "it should be " if first["msg"].startswith("Input should be ") else ""
    return f"{flag(str(first['loc'][0]))}{place} cannot be {first['input']!r:.80}: {verb}{expected}."
