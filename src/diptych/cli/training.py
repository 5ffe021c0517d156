"""The commands that train."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import diptych
from diptych.cli import show
from diptych.cli.arguments import Json, Recipe, Sources, print_result
from diptych.cli.flags import with_flags
from diptych.engine.config import MachineOptions
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.clip.config import ClipOptions
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.ground.config import GroundOptions
from diptych.methods.shrink.config import ShrinkOptions
from diptych.hpo.config import TuneOptions


@with_flags(MachineOptions)
def demo(
    *,
    out: Annotated[Path, Parameter(help="The run folder.")] = Path("runs/demo"),
    every: Annotated[
        bool, Parameter(name="--all", negative=(), help="Go on to shrink, caption, answer, chat and index.")
    ] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.demo(out, all=every, **options), as_json, show.demo)


@with_flags(ClipOptions)
def train_clip(
    *data: Sources,
    recipe: Recipe = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.train_clip(data or None, recipe=recipe, **options), as_json, show.training, has_team=True)


@with_flags(CaptionOptions)
def train_caption(
    *data: Annotated[str, Parameter(help="A sentence on each line, a column for each language, or pairs.")],
    recipe: Recipe = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.train_caption(data or None, recipe=recipe, **options), as_json, show.training, has_team=True)


@with_flags(FusionOptions)
def train_fusion(
    *data: Annotated[str, Parameter(help="Tables, the files of VQA, VCR or Hateful Memes, or text stores.")],
    recipe: Recipe = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.train_fusion(data or None, recipe=recipe, **options), as_json, show.training, has_team=True)


@with_flags(GroundOptions)
def train_ground(*data: Sources, recipe: Recipe = None, as_json: Json = False, **options: Any) -> None:
    print_result(diptych.train_ground(data or None, recipe=recipe, **options), as_json, show.training, has_team=True)


@with_flags(ShrinkOptions)
def shrink(
    model: Annotated[str | None, Parameter(help="A run folder, a model folder or a hub name.")] = None,
    /,
    *data: Sources,
    recipe: Recipe = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.shrink(model, data or None, recipe=recipe, **options), as_json, show.training, has_team=True)


@with_flags(TuneOptions)
def tune(
    recipe: Annotated[Path, Parameter(help="A TOML or YAML recipe with a [tune] table.")],
    /,
    *data: Annotated[str, Parameter(help="Replaces the recipe's data.")],
    out: Annotated[Path, Parameter(help="The search's folder. The same command resumes it.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.tune(recipe, data, out=out, **options), as_json, show.tuned)
