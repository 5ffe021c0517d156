"""`diptych eval`."""

import os
from typing import Any

from diptych.commands.config import AnyEvalOptions
from diptych.commands.loading import MODELS, Model
from diptych.data.sources.names import Source, is_hub_dataset, name_of
from diptych.engine.launching import launch, must_launch
from diptych.engine.processes import joined
from diptych.errors import InputError
from diptych.methods import METHODS
from diptych.methods.fusion.model import Fusion
from diptych.training.config import EvalOptions
from diptych.training.entry import MethodEntry
from diptych.training.eval_rows import PartChooser
from diptych.training.lineage import Name


def evaluate(model: Name | Model, data: Source, **options: Any) -> dict[str, Any]:
    """Score a model of any kind on data that fits it. Returns what `diptych eval --json` prints."""
    settings = AnyEvalOptions.parse(options)
    settings.require("it belongs to --part", settings.part not in (None, "all"), "holdout")
    if must_launch(settings):
        if not isinstance(model, str | os.PathLike):
            raise InputError("A loaded model cannot be handed to other processes. Pass its folder.")
        name = name_of(data) if is_hub_dataset(data) else os.fspath(data)
        return launch(evaluate, settings, model=os.fspath(model), data=name)
    with joined(settings):
        reranker = getattr(settings, "rerank", None)
        if reranker is not None:
            MODELS.require_kind(reranker, Fusion.KIND)
        entry = MODELS.entry_of(reranker or model)
        names = [model if isinstance(model, str | os.PathLike) else model.origin, reranker]
        rows = PartChooser.of(list(filter(None, names)), data, _options_for(entry, settings))
        return entry.loader(MODELS).evaluate(model, data, rows.settings, rows) | rows.result()


def _options_for(entry: MethodEntry, settings: EvalOptions) -> EvalOptions:
    """Refuses those that belong to other kinds of model."""
    own = entry.eval_options.model_fields
    for name in settings.model_fields_set - own.keys():
        owners = dict.fromkeys(other.title for other in METHODS.values() if name in other.eval_options.model_fields)
        settings.require(f"it belongs to {' or '.join(owners)}", False, name)
    return entry.eval_options.parse({name: value for name, value in settings.given().items() if name in own})
