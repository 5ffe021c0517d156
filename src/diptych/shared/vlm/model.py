"""The object that `diptych.load` returns for a vision-language model."""

from collections.abc import Sequence
from typing import Any

import torch

from diptych.data.media.video import USUAL_FRAMES
from diptych.engine.feature_cache import FeatureCache
from diptych.models.dual_encoder import hash_weights
from diptych.models.folder_kinds import VLM
from diptych.models.runtime import Runtime
from diptych.shared.chat.config import TextReplyOptions
from diptych.shared.chat.messages import Listener, Message, Reply, check_messages
from diptych.shared.vlm.backbone import Backbone
from diptych.shared.vlm.config import VlmConfig
from diptych.shared.vlm.conversation import VlmConversation
from diptych.shared.vlm.folder import VlmParts
from diptych.shared.vlm.inference import VlmInference
from diptych.shared.vlm.probing import runner_for


class VisionLanguageModel(VlmInference):
    """Describes images and videos, answers questions about them, and chats.

    `caption`, `ask`, `answers`, `chat`, `chat_batch`, `conversation` and `log_likelihood` are public.
    """

    KIND = VLM

    @classmethod
    def of(
        cls, parts: VlmParts, runtime: Runtime, frames: int = USUAL_FRAMES, fills_cache: bool = True
    ) -> "VisionLanguageModel":
        config = parts.config or VlmConfig(tiles=usual_tiles(runtime))
        backbone = merged_backbone(parts, runtime)
        backbone.set_int8(config.int8 and runtime.offers_int8 if runtime.int8 is None else runtime.int8)
        return cls(backbone, config, runner_for(backbone, config.tiles, FeatureCache(), fills_cache), frames)

    def chat(self, message: Message, on_part: Listener | None = None, **options: Any) -> Reply:
        """A message is a text, an image or a list of these. A string is always text, so a file is a `Path`."""
        return self.conversation(**options).say(message, on_part)

    def chat_batch(self, messages: Sequence[Message], **options: Any) -> list[Reply]:
        """A reply to each, as `chat` would give it."""
        check_messages(messages)
        return self.conversation(**options).say_each(messages)

    def conversation(self, **options: Any) -> VlmConversation:
        """`options` are flags of `diptych chat`, such as `sample` and `system`."""
        return self.open_conversation(TextReplyOptions.parse(options))

    def open_conversation(self, options: TextReplyOptions) -> VlmConversation:
        options.require("nothing is sampled", options.sample, "seed")
        return VlmConversation(self, options)


def usual_tiles(runtime: Runtime) -> int | None:
    return 1 if runtime.device.type == "cpu" else None


def merged_backbone(parts: VlmParts, runtime: Runtime, dtype: torch.dtype | None = None) -> Backbone:
    backbone = Backbone(parts.base, runtime, dtype)
    if parts.weights is not None:
        backbone.model.load_state_dict(parts.weights, strict=False)  # Tied weights are stored once.
        backbone.changes = hash_weights(parts.weights)
    if parts.adapter is not None:
        parts.adapter.merge_into(backbone)
    return backbone
