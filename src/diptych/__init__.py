"""Diptych trains, scores and runs vision-language models on your own images and text.

The names in `__all__` are the public API. Every other module may change between releases.
"""

import importlib
from functools import partial
from typing import TYPE_CHECKING, Any

from diptych.errors import DiptychError, InputError, TrainingError

if TYPE_CHECKING:
    from diptych.commands.ask import ask
    from diptych.commands.audit import audit
    from diptych.commands.blend import blend
    from diptych.commands.cache import cache
    from diptych.commands.caption import caption
    from diptych.commands.chat import chat
    from diptych.commands.check import check
    from diptych.commands.classify import classify
    from diptych.commands.demo import demo
    from diptych.commands.doctor import doctor
    from diptych.commands.embed import embed
    from diptych.commands.evaluate import evaluate
    from diptych.commands.export import export
    from diptych.commands.index import index
    from diptych.commands.loading import load
    from diptych.commands.pack import pack
    from diptych.commands.push import push
    from diptych.commands.search import Searcher, search
    from diptych.commands.train import (
        shrink,
        train_caption,
        train_classifier,
        train_clip,
        train_fusion,
        train_ground,
        train_vlm,
    )
    from diptych.commands.tune import tune
    from diptych.engine.callbacks import Progress
    from diptych.exporters.exported_encoder import ExportedEncoder
    from diptych.methods.caption.model import Captioner
    from diptych.methods.fusion.model import Fusion
    from diptych.methods.ground.model import Grounded
    from diptych.models.encoder import Encoder
    from diptych.serving.serve import serve
    from diptych.shared.vlm.model import VisionLanguageModel

__version__ = "0.1.0"
__all__ = [
    "Captioner",
    "DiptychError",
    "Encoder",
    "ExportedEncoder",
    "Fusion",
    "Grounded",
    "InputError",
    "Progress",
    "Searcher",
    "TrainingError",
    "VisionLanguageModel",
    "ask",
    "audit",
    "blend",
    "cache",
    "caption",
    "chat",
    "check",
    "classify",
    "demo",
    "doctor",
    "embed",
    "evaluate",
    "export",
    "index",
    "load",
    "pack",
    "push",
    "search",
    "serve",
    "shrink",
    "train_caption",
    "train_classifier",
    "train_clip",
    "train_fusion",
    "train_ground",
    "train_vlm",
    "tune",
]
# The module of each public name that is not in `commands/<name>.py`.
_MODULES = {
    "Captioner": "methods.caption.model",
    "Encoder": "models.encoder",
    "ExportedEncoder": "exporters.exported_encoder",
    "Fusion": "methods.fusion.model",
    "Grounded": "methods.ground.model",
    "Progress": "engine.callbacks",
    "Searcher": "commands.search",
    "VisionLanguageModel": "shared.vlm.model",
    "load": "commands.loading",
    "serve": "serving.serve",
    **{name: "commands.train" for name in __all__ if name == "shrink" or name.startswith("train_")},
}


def __getattr__(name: str) -> Any:
    # Imported on first use, since torch takes seconds and `--help` should not.
    method = name.removeprefix("train_")
    if name not in __all__ and method != name and method in importlib.import_module("diptych.methods").METHODS:
        return partial(importlib.import_module("diptych.commands.train").train, method)
    if name not in __all__:
        raise AttributeError(f"module 'diptych' has no attribute '{name}'")
    module = _MODULES.get(name, f"commands.{name}")
    return getattr(importlib.import_module(f"diptych.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
