"""What the server needs of particular methods: the verbs that a model offers, and the calls that differ by method."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from diptych.commands.config import SearchOptions
from diptych.commands.loading import model_fingerprint
from diptych.commands.search import Found, reranked_hits
from diptych.data.media.images import ImageRef
from diptych.exporters.exported_encoder import ExportedEncoder
from diptych.indexing.store import Index
from diptych.methods.caption.shape import CAPTIONER
from diptych.methods.fusion.shape import FUSION
from diptych.methods.ground.shape import GROUNDED
from diptych.metrics.ranks import Embeddings
from diptych.models.base_encoder import BaseEncoder
from diptych.models.folder_kinds import VLM

if TYPE_CHECKING:
    from diptych.commands.torch_models import Model
    from diptych.methods.fusion.model import Fusion
    from diptych.methods.ground.model import Grounded

Verb = Literal["embed", "classify", "caption", "ask", "chat", "rerank"]


def verbs_of(model: Model) -> list[Verb]:
    """Empty for a model that cannot be served."""
    if isinstance(model, ExportedEncoder):
        towers = model.rules.towers
        can_classify = "image" in towers and ("text" in towers or bool(model.labels))
        return ["embed", "classify"] if can_classify else ["embed"]
    if isinstance(model, BaseEncoder):
        return ["embed", "classify"]
    if model.KIND == CAPTIONER:
        return ["caption"]
    if model.KIND == VLM:
        return ["caption", "ask", "chat"]
    if model.KIND == GROUNDED:
        retrieves = cast("Grounded", model).network.config.retrieval
        return ["caption", "ask", "chat", "embed"] if retrieves else ["caption", "ask", "chat"]
    fusion = cast("Fusion", model)
    if fusion.network.config.regions.source == "stored" or (fusion.task == "pretrain" and not fusion.can_match):
        return []
    return ["ask", "rerank"] if fusion.can_match else ["ask"]


def keep_off_disk(model: Any) -> None:
    """Nothing of an upload is to stay there."""
    for side in model.encoder.sides if getattr(model, "encoder", None) is not None else ():
        side.store = None
    if (vlm := model if model.KIND == VLM else getattr(model, "vlm", None)) is not None:
        vlm.keep_off_disk()


def embedding_fingerprint(model: Model) -> str:
    """What an index made with this model records. Empty for a model without embeddings."""
    if "embed" not in verbs_of(model):
        return ""
    return model_fingerprint(cast("BaseEncoder | Grounded", model))


def search_and_rerank(
    index: Index, embedding: Embeddings, text: str, model: Model, options: SearchOptions, offset: int
) -> Found:
    return reranked_hits(index, embedding, text, cast("Fusion", model), options, offset)


def best_answers(model: Model, image: ImageRef, text: str, choices: Sequence[str], top: int) -> list[tuple[str, float]]:
    """At most `top` answers with their confidence, best first."""
    if model.KIND == FUSION:
        return cast("Fusion", model).ask(image, text, choices=choices, top=top)[:top]
    return cast("Grounded", model).ask(image, text, choices=choices)[:top]
