"""A conversation with any model that chats, for the terminal and the server."""

from diptych.commands.torch_models import Model
from diptych.errors import InputError
from diptych.indexing.store import Index
from diptych.methods.ground.chat import Conversation
from diptych.methods.ground.config import ReplyOptions
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.sighted_chat import SightedConversation
from diptych.shared.chat.config import TextReplyOptions
from diptych.shared.vlm.conversation import VlmConversation
from diptych.shared.vlm.model import VisionLanguageModel

AnyConversation = Conversation | VlmConversation
_WORDS_ALONE = "this model replies in words. `train ground --lm` teaches it to show images"


def reply_options(**options: object) -> ReplyOptions:
    return ReplyOptions.parse(options)


def open_conversation(model: Model, index: Index | None, options: ReplyOptions) -> AnyConversation:
    """Refuses options that the model or the index cannot follow."""
    if isinstance(model, Grounded):
        return model.open_conversation(index, options)
    assert isinstance(model, VisionLanguageModel)
    if index is not None:
        raise InputError(f"An index would have no effect: {_WORDS_ALONE}.")
    options.require(_WORDS_ALONE, options.picture != "force", "picture")
    of_images = ReplyOptions.model_fields.keys() - {*TextReplyOptions.model_fields, "picture"}
    options.require(_WORDS_ALONE, False, *sorted(of_images))
    return model.open_conversation(options)


def paints(conversation: AnyConversation) -> bool:
    return isinstance(conversation, Conversation | SightedConversation) and conversation.gallery.paints
