"""What the server needs of particular methods: the verbs that a model offers, and the calls that differ by method."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from torch import Tensor

from diptych.commands.config import SearchOptions
from diptych.commands.index import model_fingerprint
from diptych.commands.loading import Model
from diptych.commands.search import Found, reranked_hits
from diptych.data.media.images import ImageLike, ImageRef
from diptych.indexing.store import Index
from diptych.methods.caption.model import Captioner
from diptych.methods.fusion.model import Fusion
from diptych.methods.ground.chat import Conversation, Reply, Shown, reply_to
from diptych.methods.ground.config import ReplyOptions
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.turns import Turn, turn_of
from diptych.metrics.ranks import Embeddings
from diptych.models.encoder import Encoder

Verb = Literal["embed", "classify", "caption", "ask", "chat", "rerank"]
ChatMessage = tuple[Literal["user", "model"], Sequence[str | ImageRef]]  # a role and its parts
EncodeImages = Callable[[list[ImageLike]], Tensor]  # -> [n,E] of the frozen encoder


def verbs_of(model: Model) -> list[Verb]:
    """Empty for a model that cannot be served."""
    if isinstance(model, Encoder):
        return ["embed", "classify"]
    if isinstance(model, Captioner):
        return ["caption"]
    if isinstance(model, Grounded):
        return ["caption", "ask", "chat", "embed"] if model.network.config.retrieval else ["caption", "ask", "chat"]
    assert isinstance(model, Fusion)
    if model.network.config.regions.source == "stored" or (model.task == "pretrain" and not model.can_match):
        return []
    return ["ask", "rerank"] if model.can_match else ["ask"]


def embedding_fingerprint(model: Model) -> str:
    """What an index made with this model records. Empty for a model without embeddings."""
    if "embed" not in verbs_of(model):
        return ""
    assert isinstance(model, Encoder | Grounded)
    return model_fingerprint(model)


def search_and_rerank(index: Index, embedding: Embeddings, text: str, model: Model, options: SearchOptions) -> Found:
    assert isinstance(model, Fusion)
    return reranked_hits(index, embedding, text, model, options)


def best_answers(model: Model, image: ImageRef, text: str, choices: Sequence[str], top: int) -> list[tuple[str, float]]:
    """At most `top` answers with their confidence, best first."""
    if isinstance(model, Fusion):
        return model.ask(image, text, choices=choices, top=top)[:top]
    assert isinstance(model, Grounded)
    return model.ask(image, text, choices=choices)[:top]


def reply_options(picture: str, max_length: int) -> ReplyOptions:
    return ReplyOptions.parse({"picture": picture, "max_length": max_length})


def open_conversation(model: Model, index: Index | None, options: ReplyOptions) -> Conversation:
    """Refuses options that the model or the index cannot follow."""
    assert isinstance(model, Grounded)
    return Conversation(model, index, options)


def reply_to_messages(
    conversation: Conversation,
    messages: Sequence[ChatMessage],
    encode_images: EncodeImages,
    on_part: Callable[[str | Shown], None] | None,
) -> Reply:
    """Replies to the last message. The others become the conversation's history."""
    turns = [_turn(message, encode_images) for message in messages]
    conversation.turns = turns[:-1]
    (reply,) = reply_to([conversation], turns[-1:], on_part)
    return reply


def _turn(message: ChatMessage, encode_images: EncodeImages) -> Turn:
    role, parts = message
    if role == "user":
        return turn_of(parts, encode_images)
    if not parts:  # An earlier reply may have been empty.
        return Turn([], "model")
    return replace(turn_of(parts, encode_images), role="model")
