"""Chat over HTTP. The client sends the whole conversation each time, so the server keeps none."""

import asyncio
import json
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from diptych.data.media.images import ImageLike, ImageRef, as_image_ref
from diptych.errors import InputError
from diptych.methods.ground.chat import Conversation, Listener, Shown, reply_to
from diptych.methods.ground.config import ReplyOptions
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.turns import Turn, turn_of
from diptych.serving import schemas
from diptych.serving.errors import error_body
from diptych.serving.images import data_url
from diptych.serving.service import Service, as_unicode

Part = schemas.TextPart | schemas.ImagePart
_EMBEDDINGS_KEPT = 1024


class _ClientLeftError(Exception):
    pass


class Chats:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._seen = OrderedDict[tuple[int, str], Tensor]()  # so that a turn does not encode the earlier images again

    async def reply(self, request: schemas.ChatRequest) -> schemas.Reply:
        return await (await self._prepared(request))(None)

    async def stream(self, request: schemas.ChatRequest) -> AsyncIterator[str]:
        """A bad request is refused before the first line."""
        answer, loop, has_left = await self._prepared(request), asyncio.get_running_loop(), threading.Event()
        parts = asyncio.Queue[Part | None]()

        def hear(part: str | Shown) -> None:
            if has_left.is_set():
                raise _ClientLeftError
            loop.call_soon_threadsafe(parts.put_nowait, _part(part, request))

        async def lines() -> AsyncIterator[str]:
            answering = asyncio.ensure_future(answer(hear))
            answering.add_done_callback(lambda _: parts.put_nowait(None))
            try:
                while (part := await parts.get()) is not None:
                    yield json.dumps({"part": part.model_dump(exclude_none=True)}) + "\n"
                yield json.dumps({"reply": answering.result().model_dump(exclude_none=True)}) + "\n"
            except InputError as error:
                yield json.dumps(error_body(400, str(error))) + "\n"
            finally:
                has_left.set()
                answering.cancel()

        return lines()

    async def _prepared(
        self, request: schemas.ChatRequest
    ) -> Callable[[Listener | None], Coroutine[Any, Any, schemas.Reply]]:
        service, messages = self._service, request.messages
        model = service.shelf.model(request.model, "chat").model
        assert isinstance(model, Grounded)
        if messages[-1].role != "user":
            raise InputError("The last message must be the user's.")
        if any(
            not any(getattr(part, "text", "an image").strip() for part in one.parts)
            for one in messages
            if one.role == "user"
        ):
            raise InputError("A message is empty. Give a text or an image.")
        if sum(isinstance(part, schemas.ImagePart) for one in messages for part in one.parts) > schemas.MOST_IMAGES:
            raise InputError(f"A conversation has at most {schemas.MOST_IMAGES} images.")
        index = None if request.index is None else service.shelf.index(request.index).store
        options = ReplyOptions.parse({"picture": request.picture, "max_length": request.max_length})
        if (
            index is not None
            and index.manifest.fingerprint != (await service.worker.alone(lambda: model.fingerprint))[0]
        ):
            raise InputError(f"The index '{request.index}' was made with other weights than this model's.")
        conversation, _ = await service.worker.alone(lambda: Conversation(model, index, options))
        said = [
            [part.text if isinstance(part, schemas.TextPart) else await service.image(part.image) for part in one.parts]
            for one in messages
        ]

        def write(listener: Listener | None) -> schemas.Reply:
            turns = [self._turn(model, one.role, own) for one, own in zip(messages, said, strict=True)]
            conversation.turns = turns[:-1]
            (reply,) = reply_to([conversation], turns[-1:], listener)
            parts = [_part(part, request) for part in reply.parts]
            return schemas.Reply(text=reply.text, parts=parts, notes=as_unicode(reply.notes))

        async def answer(listener: Listener | None) -> schemas.Reply:
            return (await service.worker.alone(lambda: write(listener)))[0]

        return answer

    def _turn(self, model: Grounded, role: str, parts: list[str | ImageRef]) -> Turn:
        if role == "model" and not parts:
            return Turn([], "model")
        turn = turn_of(parts, lambda images: self._look(model, images))
        return replace(turn, role="model") if role == "model" else turn

    def _look(self, model: Grounded, images: list[ImageLike]) -> Tensor:
        embeddings = []
        for image in map(as_image_ref, images):
            if (key := (id(model), image.key)) not in self._seen:
                self._seen[key] = model.look([image])[0]
            self._seen.move_to_end(key)
            embeddings.append(self._seen[key])
        while len(self._seen) > _EMBEDDINGS_KEPT:
            self._seen.popitem(last=False)
        return torch.stack(embeddings) if embeddings else torch.zeros(0)


def _part(part: str | Shown, request: schemas.ChatRequest) -> Part:
    if isinstance(part, str):
        return schemas.TextPart(text=part)
    image = data_url(part.open()) if part.id is None else schemas.Indexed(index=request.index, id=part.id)
    return schemas.ImagePart(image=image, score=part.score)
