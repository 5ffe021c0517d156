"""Chat over HTTP. The client sends the whole conversation each time, so the server keeps none."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any

from diptych.commands.conversations import open_conversation, reply_options
from diptych.commands.served import embedding_fingerprint
from diptych.data.media.images import ImageRef
from diptych.errors import InputError
from diptych.indexing.manifest import is_index
from diptych.serving import schemas
from diptych.serving.errors import error_body
from diptych.serving.images import data_url
from diptych.serving.service import Service, as_unicode
from diptych.shared.chat.messages import Said, Shown

Part = schemas.TextPart | schemas.ImagePart
OnPart = Callable[[str | Shown], None]


class _ClientLeftError(Exception):
    pass


class Chats:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def reply(self, request: schemas.ChatRequest) -> schemas.Reply:
        answer = await self._prepared(self._completed(request))
        return await answer(None)

    async def stream(self, request: schemas.ChatRequest) -> AsyncIterator[str]:
        """A bad request is refused before the first line."""
        request = self._completed(request)
        answer = await self._prepared(request)
        loop = asyncio.get_running_loop()
        has_left = threading.Event()
        parts = asyncio.Queue[Part | None]()

        def on_part(part: str | Shown) -> None:
            if has_left.is_set():
                raise _ClientLeftError
            loop.call_soon_threadsafe(parts.put_nowait, _part(part, request))

        async def lines() -> AsyncIterator[str]:
            answering = asyncio.ensure_future(answer(on_part))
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

    def _completed(self, request: schemas.ChatRequest) -> schemas.ChatRequest:
        """With the model and the index, where only one fits."""
        registry = self._service.registry
        name = request.model
        if (
            name is None
            and request.index is not None
            and "chat" in (own := registry.index(request.index).embedder).verbs
        ):
            name = own.name
        served = registry.model(name, "chat")
        index = request.index
        if index is None and request.picture != "forbid":
            own_indexes = (other for other in registry.indexes.values() if other.embedder is served)
            fitting = [other.name for other in own_indexes if is_index(other.store.folder)]
            if len(fitting) > 1 and request.picture == "force":
                raise InputError(f"Name the index: {', '.join(fitting)}.")
            index = fitting[0] if len(fitting) == 1 else None
        return request.model_copy(update={"model": served.name, "index": index})

    async def _prepared(
        self, request: schemas.ChatRequest
    ) -> Callable[[OnPart | None], Coroutine[Any, Any, schemas.Reply]]:
        """Checks the request and reads its images. Returns the function that writes the reply."""
        registry = self._service.registry
        worker = self._service.worker
        served = registry.model(request.model, "chat")
        model = served.model
        _check_messages(request.messages)
        index = None if request.index is None else registry.index(request.index).store
        options = reply_options(picture=request.picture, max_length=request.max_length, system=request.system)
        if index is not None and "embed" in served.verbs:
            fingerprint, _ = await worker.alone(partial(embedding_fingerprint, model))
            if index.manifest.fingerprint != fingerprint:
                raise InputError(f"The index '{request.index}' was made with other weights than this model's.")
        conversation, _ = await worker.alone(partial(open_conversation, model, index, options))
        messages = [await self._with_images(message) for message in request.messages]

        def write(on_part: OnPart | None) -> schemas.Reply:
            conversation.recall(messages[:-1])
            reply = conversation.say(messages[-1][1], on_part)
            parts = [_part(part, request) for part in reply.parts]
            return schemas.Reply(text=reply.text, parts=parts, notes=as_unicode(reply.notes))

        async def answer(on_part: OnPart | None) -> schemas.Reply:
            reply, _ = await worker.alone(partial(write, on_part))
            return reply

        return answer

    async def _with_images(self, message: schemas.ChatMessage) -> Said:
        parts: list[str | ImageRef] = [
            part.text if isinstance(part, schemas.TextPart) else await self._service.image(part.image)
            for part in message.parts
        ]
        return message.role, parts


def _check_messages(messages: list[schemas.ChatMessage]) -> None:
    if messages[-1].role != "user":
        raise InputError("The last message must be the user's.")
    for message in messages:
        has_content = any(isinstance(part, schemas.ImagePart) or part.text.strip() for part in message.parts)
        if message.role == "user" and not has_content:
            raise InputError("A message is empty. Give a text or an image.")
    images = sum(isinstance(part, schemas.ImagePart) for message in messages for part in message.parts)
    if images > schemas.MOST_IMAGES:
        raise InputError(f"A conversation has at most {schemas.MOST_IMAGES} images.")


def _part(part: str | Shown, request: schemas.ChatRequest) -> Part:
    if isinstance(part, str):
        return schemas.TextPart(text=part)
    image = data_url(part.open()) if part.id is None else schemas.Indexed(index=request.index, id=part.id)
    return schemas.ImagePart(image=image, score=part.score, name=as_unicode(part.source))
