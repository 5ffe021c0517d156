"""The commands that train.

`data` is a path, a pattern, a `datasets` object, or a list of them. `options` are the command's flags with
underscores, such as `out`, `val` and `batch_size`; `--from` is `from_`. They override the recipe.
"""

import os
import time
from collections.abc import Sequence
from typing import Any

from diptych.data.sources.names import Source
from diptych.engine.callbacks import OnValidation, calling_back
from diptych.engine.config import TrainOptions
from diptych.engine.launching import launch, must_launch
from diptych.engine.recipes import build_options
from diptych.errors import InputError
from diptych.methods import METHODS

Data = Source | Sequence[Source]
Recipe = str | os.PathLike[str] | None


def train(
    method: str, data: Data = None, *, recipe: Recipe = None, on_validation: OnValidation | None = None, **options: Any
) -> dict[str, Any]:
    """Train with any method of the registry."""
    entry = METHODS[method]
    requested = build_options(entry.options, options if data is None else {"data": data, **options}, recipe)
    started = time.monotonic()
    # Imported here, so that a wrong option does not wait for torch.
    from diptych.engine.logs import import_wandb
    from diptych.training.loading import ModelOpener
    from diptych.training.trainer import run_training

    if not isinstance(requested, TrainOptions) and on_validation is not None:
        raise InputError(f"on_validation would never be called: '{method}' takes no steps.")
    if isinstance(requested, TrainOptions) and requested.wandb is not None:
        import_wandb()  # A missing package should not wait for the data to be read.
    if not (on_validation is None or callable(on_validation)):
        raise InputError("on_validation must be a function of one argument.")
    if must_launch(requested):
        with calling_back(on_validation):
            return launch(train, requested, method=method)
    return run_training(entry, requested, ModelOpener(METHODS), on_validation, started)


def train_clip(
    data: Data = None, *, recipe: Recipe = None, on_validation: OnValidation | None = None, **options: Any
) -> dict[str, Any]:
    """Train or fine-tune a dual encoder. Returns what `diptych train clip --json` prints."""
    return train("clip", data, recipe=recipe, on_validation=on_validation, **options)


def train_classifier(data: Data = None, *, recipe: Recipe = None, **options: Any) -> dict[str, Any]:
    """Fit a classifier on a frozen encoder. Returns what `diptych train classifier --json` prints."""
    return train("classifier", data, recipe=recipe, **options)


def train_vlm(
    data: Data = None, *, recipe: Recipe = None, on_validation: OnValidation | None = None, **options: Any
) -> dict[str, Any]:
    """Tune a pretrained vision-language model. Returns what `diptych train vlm --json` prints."""
    return train("vlm", data, recipe=recipe, on_validation=on_validation, **options)


def train_caption(
    data: Data = None, *, recipe: Recipe = None, on_validation: OnValidation | None = None, **options: Any
) -> dict[str, Any]:
    """Train a captioner. Returns what `diptych train caption --json` prints."""
    return train("caption", data, recipe=recipe, on_validation=on_validation, **options)


def train_fusion(
    data: Data = None, *, recipe: Recipe = None, on_validation: OnValidation | None = None, **options: Any
) -> dict[str, Any]:
    """Train a model that reads an image with a text. Returns what `diptych train fusion --json` prints."""
    return train("fusion", data, recipe=recipe, on_validation=on_validation, **options)


def train_ground(
    data: Data = None, *, recipe: Recipe = None, on_validation: OnValidation | None = None, **options: Any
) -> dict[str, Any]:
    """Ground a frozen language model in images. Returns what `diptych train ground --json` prints."""
    return train("ground", data, recipe=recipe, on_validation=on_validation, **options)


def shrink(
    model: str | os.PathLike[str] | None = None,
    data: Data = None,
    *,
    recipe: Recipe = None,
    on_validation: OnValidation | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Make a dual encoder smaller. Returns what `diptych shrink --json` prints."""
    given = {} if model is None else {"model": model}
    return train("shrink", data, recipe=recipe, on_validation=on_validation, **given, **options)
