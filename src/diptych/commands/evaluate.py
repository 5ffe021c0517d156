"""`diptych eval`."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from diptych.commands.config import AnyEvalOptions
from diptych.commands.loading import is_export, open_dual_encoder
from diptych.data.sources.names import Source, is_hub_dataset, name_of
from diptych.engine.cluster import find_seat
from diptych.engine.launching import launch, must_launch
from diptych.errors import InputError
from diptych.methods import METHODS
from diptych.methods.fusion.shape import FUSION
from diptych.shared.contrastive.config import DualEvalOptions
from diptych.shared.dual_evaluation import evaluate_dual_encoder
from diptych.training.config import EvalOptions
from diptych.training.entry import MethodEntry
from diptych.training.eval_rows import PartChooser
from diptych.training.lineage import Name

if TYPE_CHECKING:
    from diptych.commands.torch_models import Model


def evaluate(model: Name | Model, data: Source, **options: Any) -> dict[str, Any]:
    """Score a model of any kind on data that fits it. Returns what `diptych eval --json` prints."""
    requested = AnyEvalOptions.parse(options)
    requested.require("it belongs to --part", requested.part not in (None, "all"), "holdout")
    if is_export(model) and getattr(requested, "rerank", None) is None:
        return _evaluate_export(model, data, requested)
    if must_launch(requested):
        if not isinstance(model, str | os.PathLike):
            raise InputError("A loaded model cannot be handed to other processes. Pass its folder.")
        name = name_of(data) if is_hub_dataset(data) else os.fspath(data)
        return launch(evaluate, requested, model=os.fspath(model), data=name)
    return _evaluate_torch_model(model, data, requested)


def _evaluate_export(model: Name | Model, data: Source, requested: EvalOptions) -> dict[str, Any]:
    if requested.processes > 1 or find_seat() is not None:
        raise InputError("An ONNX export is scored by one process, which uses every core. Start only one.")
    requested.require("there is only one process", False, *requested.FOR_SEVERAL_PROCESSES)
    name = model if isinstance(model, str | os.PathLike) else model.origin
    rows = PartChooser.of([name], data, _options_for(METHODS["clip"], requested))
    options = rows.options
    assert isinstance(options, DualEvalOptions)
    return evaluate_dual_encoder(partial(open_dual_encoder, model, options), data, options, rows) | rows.result()


def _evaluate_torch_model(model: Name | Model, data: Source, requested: EvalOptions) -> dict[str, Any]:
    from diptych.commands.torch_models import MODELS
    from diptych.engine.processes import joined

    with joined(requested):
        reranker = getattr(requested, "rerank", None)
        if reranker is not None:
            MODELS.require_kind(reranker, FUSION)
        entry = MODELS.entry_of(reranker or model)
        names = [model if isinstance(model, str | os.PathLike) else model.origin, reranker]
        rows = PartChooser.of(list(filter(None, names)), data, _options_for(entry, requested))
        return entry.loader(MODELS).evaluate(model, data, rows.options, rows) | rows.result()


def _options_for(entry: MethodEntry, options: EvalOptions) -> EvalOptions:
    """The options for this kind of model. Refuses those that belong to other kinds of model."""
    accepted = entry.eval_options.model_fields
    for name in options.model_fields_set - accepted.keys():
        owners = dict.fromkeys(other.title for other in METHODS.values() if name in other.eval_options.model_fields)
        options.require(f"it belongs to {' or '.join(owners)}", False, name)
    return entry.eval_options.parse({name: value for name, value in options.given().items() if name in accepted})
