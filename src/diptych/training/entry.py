"""A method's line in the registry. Imports nothing of the method until it is asked for, and no torch."""

import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any

from diptych.errors import InputError


@dataclass(frozen=True)
class MethodEntry:
    """The method `adapter` is the folder `methods/adapter/`, with these names:

    - config.py: `AdapterOptions`, and `AdapterEvalOptions` if `eval` takes flags for it
    - method.py: `AdapterMethod`
    - loader.py: `AdapterLoader`
    - checks.py: `trials`, for `diptych doctor`. The first method also makes the encoder that all trials use.
    """

    name: str
    kind: str  # of the models that it makes, as their folders name it
    title: str  # of such a model, in a sentence
    help: str
    data_help: str = "Training data: tables, image folders or shards."
    takes_model: bool = False  # Then the command is `diptych NAME MODEL DATA`, and not `diptych train NAME DATA`.
    opens_as: str = ""  # another kind that its models are, once they are loaded

    @property
    def command(self) -> str:
        return self.name if self.takes_model else f"train {self.name}"

    @property
    def options(self) -> Any:
        return getattr(self._module("config"), f"{self.name.title()}Options")

    @property
    def eval_options(self) -> Any:
        from diptych.training.config import EvalOptions

        return getattr(self._module("config"), f"{self.name.title()}EvalOptions", EvalOptions)

    @property
    def method(self) -> Any:
        return getattr(self._module("method"), f"{self.name.title()}Method")

    @property
    def loader(self) -> Any:
        if not self._has_module("loader"):
            raise InputError(f"The method '{self.name}' has no loader.py, so its models cannot be opened.")
        return getattr(self._module("loader"), f"{self.name.title()}Loader")

    @property
    def checks(self) -> Any:
        return self._module("checks") if self._has_module("checks") else None

    def _has_module(self, name: str) -> bool:
        return importlib.util.find_spec(f"diptych.methods.{self.name}.{name}") is not None

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"diptych.methods.{self.name}.{name}")
