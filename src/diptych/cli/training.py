"""The commands that train."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import diptych
from diptych.cli import show
from diptych.cli.arguments import Json, Recipe, print_result
from diptych.cli.flags import with_flags
from diptych.commands.train import train
from diptych.engine.config import MachineOptions
from diptych.hpo.config import TuneOptions
from diptych.methods import METHODS


@with_flags(MachineOptions)
def demo(
    *,
    out: Annotated[Path, Parameter(help="Write the demo's run to this folder.")] = Path("runs/demo"),
    all_methods: Annotated[
        bool,
        Parameter(
            name="--all",
            negative=(),
            help="After fine-tuning, also demonstrate shrinking, question answering, captioning, chat and search.",
        ),
    ] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.demo(out, all=all_methods, **options), as_json, show.demo)


def __getattr__(name: str) -> Callable[..., None]:
    """The command of a registered method, by that method's name."""
    if name not in METHODS:
        raise AttributeError(name)
    entry = METHODS[name]

    def on_data(*data: str, recipe: Recipe = None, as_json: Json = False, **options: Any) -> None:
        result = train(name, data or None, recipe=recipe, **options)
        print_result(result, as_json, show.training, is_distributed=True)

    def on_model(
        model: Annotated[
            str | None, Parameter(help="The model to start from: a run folder, a model folder or a hub name.")
        ] = None,
        /,
        *data: str,
        recipe: Recipe = None,
        as_json: Json = False,
        **options: Any,
    ) -> None:
        given = {} if model is None else {"model": model}
        on_data(*data, recipe=recipe, as_json=as_json, **given, **options)

    command = on_model if entry.takes_model else on_data
    command.__annotations__["data"] = Annotated[str, Parameter(help=entry.data_help)]
    return with_flags(entry.options)(command)


@with_flags(TuneOptions)
def tune(
    recipe: Annotated[Path, Parameter(help="The recipe to tune: a TOML or YAML file with a [tune] table.")],
    /,
    *data: Annotated[str, Parameter(help="The training data, which replaces the recipe's.")],
    out: Annotated[Path, Parameter(help="The folder for the search and its trials. The same command resumes it.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.tune(recipe, data, out=out, **options), as_json, show.tuned)
