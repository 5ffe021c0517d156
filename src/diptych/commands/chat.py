"""`diptych chat`."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from diptych import console
from diptych.commands.config import ChatOptions
from diptych.commands.conversations import open_conversation, paints
from diptych.commands.torch_models import Model, open_writer
from diptych.data.arguments import text_or_image
from diptych.errors import InputError
from diptych.files import digest, write_new
from diptych.indexing.store import Index
from diptych.methods.ground.config import ReplyOptions
from diptych.shared.chat.messages import Item, Message, Shown
from diptych.shared.vlm.model import VisionLanguageModel
from diptych.training.lineage import Name

Part = str | dict[str, Any]  # a piece of text, or an image as in the result
_ANY_VIDEO = Path("any.mp4")


class Session:
    """A conversation whose generated images go to files."""

    def __init__(self, model: Name | Model, options: ChatOptions, message: Sequence[Item] | None = None) -> None:
        """Without a `message`, any may follow."""
        options.check_reply()
        options.require("--score writes no reply", not options.score, *ReplyOptions.model_fields, "index", "out")
        self.options = options
        index = None if options.index is None else Index(options.index)
        shown = [_ANY_VIDEO] if message is None else [item for item in message if not isinstance(item, str)]
        self._model = open_writer(model, VisionLanguageModel, options, shown)
        self.conversation = open_conversation(self._model, index, options)
        options.require("no image can be generated", paints(self.conversation), "out")

    def say(self, message: Message, on_part: Callable[[Part], None] | None = None) -> dict[str, Any]:
        if self.options.score:
            return {"log_likelihood": round(self._model.log_likelihood(message), 4)}
        images = []

        def collect(part: str | Shown) -> None:
            if isinstance(part, Shown):
                images.append(self._described(part))
            if on_part is not None:
                on_part(part if isinstance(part, str) else images[-1])

        reply = self.conversation.say(message, collect)
        described = iter(images)
        if on_part is None:  # A stream's last line is still open.
            for note in reply.notes:
                console.warn(note)
        parts = [{"text": part} if isinstance(part, str) else next(described) for part in reply.parts]
        return {"text": reply.text, "images": images, "parts": parts, "notes": reply.notes}

    def _described(self, shown: Shown) -> dict[str, Any]:
        image = shown.source or str(self._saved(shown))
        return {"image": image, "score": round(shown.score, 6), "generated": not shown.source, "columns": shown.columns}

    def _saved(self, shown: Shown) -> Path:
        """It is named by its content, so a file of that name is the same image."""
        content = io.BytesIO()
        shown.open().save(content, "PNG")
        path = self.options.out / f"{digest(content.getvalue())[:16]}.png"
        write_new(path, content.getvalue())
        return path


def chat(
    model: Name | Model, message: Message, on_part: Callable[[Part], None] | None = None, **options: Any
) -> dict[str, Any]:
    """Reply to a message of texts and images. Returns what `diptych chat --json` prints.

    `on_part` gets each piece of text and each image as soon as it is there. The `notes` are then not printed.
    """
    requested = ChatOptions.parse(options)
    items = [message] if isinstance(message, str) or not isinstance(message, Sequence) else message
    parts = [text_or_image(item, requested.text, requested.image) for item in items]
    if not parts:
        raise InputError("The message is empty. Give a text or an image.")
    return Session(model, requested, parts).say(parts, on_part)
