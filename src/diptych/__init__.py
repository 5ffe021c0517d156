"""Diptych trains, scores and runs vision-language models on your own pictures and text.

The names in `__all__` are the public API. Every other module may change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

from diptych.errors import DiptychError, InputError, TrainingError

if TYPE_CHECKING:
    from diptych.engine.listening import Progress
    from diptych.methods.caption.captioner import Captioner
    from diptych.methods.fusion.model import Fusion
    from diptych.methods.ground.model import Grounded
    from diptych.models.encoder import Encoder
    from diptych.web.serve import serve
    from diptych.workflows.ask import ask
    from diptych.workflows.blend import blend
    from diptych.workflows.cache import cache
    from diptych.workflows.caption import caption
    from diptych.workflows.chat import chat
    from diptych.workflows.check import check
    from diptych.workflows.classify import classify
    from diptych.workflows.demo import demo
    from diptych.workflows.doctor import doctor
    from diptych.workflows.embed import embed
    from diptych.workflows.evaluate import evaluate
    from diptych.workflows.export import export
    from diptych.workflows.index import index
    from diptych.workflows.loading import load
    from diptych.workflows.pack import pack
    from diptych.workflows.push import push
    from diptych.workflows.search import Searcher, search
    from diptych.workflows.shrink import shrink
    from diptych.workflows.train_caption import train_caption
    from diptych.workflows.train_clip import train_clip
    from diptych.workflows.train_fusion import train_fusion
    from diptych.workflows.train_ground import train_ground
    from diptych.workflows.tune import tune

__version__ = "0.1.0"
__all__ = [
    "Captioner",
    "DiptychError",
    "Encoder",
    "Fusion",
    "Grounded",
    "InputError",
    "Progress",
    "Searcher",
    "TrainingError",
    "ask",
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
    "train_clip",
    "train_fusion",
    "train_ground",
    "tune",
]
_HOMES = {
    "Captioner": "methods.caption.captioner",
    "Encoder": "models.encoder",
    "Fusion": "methods.fusion.model",
    "Grounded": "methods.ground.model",
    "Progress": "engine.listening",
    "Searcher": "workflows.search",
    "load": "workflows.loading",
    "serve": "web.serve",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, since torch takes seconds and `--help` should not.
    if name not in __all__:
        raise AttributeError(f"module 'diptych' has no attribute '{name}'")
    return getattr(importlib.import_module(f"diptych.{_HOMES.get(name, f'workflows.{name}')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
