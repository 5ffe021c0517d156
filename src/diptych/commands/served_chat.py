"""What the server needs of a grounded model in order to chat."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from torch import Tensor

from diptych.commands.torch_models import Model
from diptych.data.media.images import ImageLike, ImageRef
from diptych.indexing.store import Index
from diptych.methods.ground.chat import Conversation, Reply, Shown, reply_to
from diptych.methods.ground.config import ReplyOptions
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.turns import Turn, turn_of

ChatMessage = tuple[Literal["user", "model"], Sequence[str | ImageRef]]  # a role and its parts
EncodeImages = Callable[[list[ImageLike]], Tensor]  # -> [n,E] of the frozen encoder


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
