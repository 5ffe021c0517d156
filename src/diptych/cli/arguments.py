"""What the commands have in common."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from diptych.engine.cluster import find_seat

Model = Annotated[str, Parameter(help="The model: a run folder, a checkpoint, a model folder or a hub name.")]
Data = Annotated[str, Parameter(help="The dataset: a table, a folder, or shards as a quoted pattern or a URL.")]
Sources = Annotated[str, Parameter(help="The datasets: tables, folders or shards.")]
Recipe = Annotated[Path | None, Parameter(help="Read options from this TOML or YAML file. Flags override it.")]
Json = Annotated[bool, Parameter(name="--json", negative=(), help="Print the result as one JSON object.")]


def print_result(
    result: dict[str, Any], as_json: bool, describe: Callable[[dict[str, Any]], str], is_distributed: bool = False
) -> None:
    if is_distributed and (seat := find_seat()) is not None and seat.rank > 0:
        return
    print(json.dumps(result) if as_json else describe(result))
