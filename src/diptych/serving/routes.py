"""The routes."""

import base64
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException

import diptych
from diptych.errors import InputError
from diptych.models.base_encoder import BaseEncoder
from diptych.serving import schemas
from diptych.serving.abilities import ChatModel, HasLanguages, HasTask
from diptych.serving.browsing import browsing_routes
from diptych.serving.config import ServeOptions
from diptych.serving.errors import NotFoundError, refusal, without_paths
from diptych.serving.guard import Guard
from diptych.serving.labelling import Labelling, labelling_routes
from diptych.serving.registry import ModelRegistry, ServedIndex, ServedModel
from diptych.serving.service import Service, as_unicode, cut_notes, embedder_of

if TYPE_CHECKING:
    from diptych.serving.chats import Chats

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Refusal, "description": "400 bad input, 401 no token, 404, 413 too large, 429 queue full"}
}


def build_app(registry: ModelRegistry, options: ServeOptions) -> FastAPI:
    service = Service(registry, options.batch_size)

    labelling = None if options.out is None else Labelling(service, options.out)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.start()
        yield
        if labelling is not None:
            labelling.bench.close()
        service.close()

    # FastAPI's own pages of documentation load their scripts from other sites.
    app = FastAPI(title="Diptych", version=diptych.__version__, docs_url=None, redoc_url=None, lifespan=lifespan)
    app.add_middleware(Guard, options=options)
    for kind in (InputError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    app.include_router(_page())
    routers = [_api(service, options, labelling), browsing_routes(service)]
    for router in routers if labelling is None else [*routers, labelling_routes(service, labelling)]:
        app.include_router(router, prefix="/api", responses=_REFUSALS)
    app.include_router(_openai(service), prefix="/v1", responses=_REFUSALS)
    return app


def _page() -> APIRouter:
    router = APIRouter()
    contents = {file.name: file.read_bytes() for file in files("diptych.serving").joinpath("static").iterdir()}

    @router.get("/", include_in_schema=False)
    async def page() -> Response:
        return await static("index.html")

    @router.get("/static/{name}", include_in_schema=False)
    async def static(name: str) -> Response:
        if name not in contents:
            raise NotFoundError("The page has no such file.")
        return Response(contents[name], media_type=_MEDIA_TYPES.get(name.rpartition(".")[2]))

    @router.head("/health", include_in_schema=False)
    @router.get("/health")
    async def health() -> dict[str, str]:
        """Answers while the models are busy, and needs no token."""
        return {"status": "ok"}

    return router


def _chats(service: Service) -> "Chats | None":
    """Chat imports torch, which a server of ONNX exports does without."""
    if not any("chat" in served.verbs for served in service.registry.models.values()):
        return None
    from diptych.serving.chats import Chats

    return Chats(service)


def _api(service: Service, options: ServeOptions, labelling: Labelling | None) -> APIRouter:
    router = APIRouter()
    registry = service.registry
    chats = _chats(service)

    @router.get("/models")
    def models() -> schemas.Catalogue:
        """What is served, and what each model can do."""
        return schemas.Catalogue(
            models=list(map(_model_info, registry.models.values())),
            indexes=[_index_info(registry, served) for served in registry.indexes.values()],
            max_upload=options.max_upload,
            labelling=None if labelling is None else labelling.served.name,
        )

    @router.post("/embed")
    async def embed(request: schemas.EmbedRequest) -> schemas.Vectors:
        """Unit embeddings of texts and images."""
        return await service.embed(request)

    @router.post("/search")
    async def search(request: schemas.SearchRequest) -> schemas.Hits:
        """Find images by a text or by an image."""
        return await service.search(request)

    @router.get("/picture", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    async def image(
        id: Annotated[str, Query(pattern=schemas.ID_PATTERN)],
        index: str | None = None,
        size: Annotated[int, Query(ge=16, le=2048, description="Maximum length of the longer side, in pixels.")] = 384,
    ) -> Response:
        """An indexed image as a JPEG."""
        content = await service.thumbnail(schemas.Indexed(index=index, id=id), size)
        return Response(content, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    @router.post("/preview", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    async def preview(request: schemas.PreviewRequest) -> Response:
        """Any image that the models can read, as a JPEG that a browser can show."""
        return Response(await service.thumbnail(request.image, request.size), media_type="image/jpeg")

    @router.post("/classify")
    async def classify(request: schemas.ClassifyRequest) -> schemas.Labels:
        """Each label's score for an image."""
        return await service.classify(request)

    @router.post("/caption")
    async def caption(request: schemas.CaptionRequest) -> schemas.Caption:
        """Describe an image."""
        return await service.caption(request)

    @router.post("/ask")
    async def ask(request: schemas.AskRequest) -> schemas.Answers:
        """Answer a question about an image."""
        return await service.ask(request)

    @router.post("/chat", response_model=schemas.Reply, response_model_exclude_none=True)
    async def chat(request: schemas.ChatRequest) -> schemas.Reply | Response:
        """Reply to a conversation of texts and images."""
        if chats is None:
            raise NotFoundError("This server has no model that can chat.")
        if request.stream:
            return StreamingResponse(await chats.stream(request), media_type="application/x-ndjson")
        return await chats.reply(request)

    return router


def _openai(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/models")
    async def embedding_models() -> dict[str, Any]:
        """The models that embed, in OpenAI's form."""
        names = [name for name, served in service.registry.models.items() if "embed" in served.verbs]
        return {
            "object": "list",
            "data": [{"id": name, "object": "model", "created": 0, "owned_by": "you"} for name in names],
        }

    @router.post("/embeddings")
    async def embeddings(request: schemas.EmbeddingsRequest) -> schemas.Embeddings:
        """Unit embeddings of texts, in OpenAI's form."""
        served = service.registry.model(request.model, "embed")
        width = embedder_of(served).width
        if request.dimensions not in (None, width):
            raise InputError(f"This model's embeddings have {width} dimensions, and cannot be shortened.")
        texts = await service.embed_texts(served, [request.input] if isinstance(request.input, str) else request.input)
        tokens = sum(text.tokens for text in texts)
        embeddings: Sequence[str | list[float]]
        if request.encoding_format == "base64":
            embeddings = [base64.b64encode(text.embedding.astype("<f4").tobytes()).decode() for text in texts]
        else:
            embeddings = [text.embedding.tolist() for text in texts]
        data = [schemas.Embedding(index=place, embedding=embedding) for place, embedding in enumerate(embeddings)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return schemas.Embeddings(model=served.name, data=data, usage=usage, notes=cut_notes(texts))

    return router


def _index_info(registry: ModelRegistry, served: ServedIndex) -> schemas.IndexInfo:
    """One that cannot be read says so, and the others still work."""
    progress = served.filling.progress  # First, so that a finished index shows all of its rows.
    rows = 0
    problem = None
    try:
        rows = len(registry.index(served.name).store)
    except InputError as error:
        problem = without_paths(str(error))
    return schemas.IndexInfo(
        name=served.name,
        model=served.embedder.name,
        rows=rows,
        columns=as_unicode(served.store.manifest.columns),
        problem=problem,
        indexing=schemas.Progress.model_validate(progress),
    )


def _model_info(served: ServedModel) -> schemas.ModelInfo:
    model = served.model
    return schemas.ModelInfo(
        name=served.name,
        kind=model.KIND,
        labels=model.labels if isinstance(model, BaseEncoder) else [],
        verbs=served.verbs,
        languages=model.languages if isinstance(model, HasLanguages) else [],
        task=model.task if isinstance(model, HasTask) else None,
        paints=isinstance(model, ChatModel) and model.painter is not None,
    )


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, InputError):
        return refusal(404 if isinstance(error, NotFoundError) else 400, str(error))
    if isinstance(error, HTTPException):
        return refusal(error.status_code, f"{error.detail}.", error.headers)
    if not isinstance(error, RequestValidationError):
        return refusal(500, "The server failed. Its log has the cause.")
    # Of a union's complaints, the deepest is about the member that was meant. The input is never repeated.
    problem = max(error.errors(), key=lambda complaint: len(complaint["loc"]))
    if problem["type"] == "json_invalid" or problem["loc"] == ("body",):
        return refusal(400, "The body must be a JSON object, sent as application/json.")
    place = ".".join(str(step) for step in problem["loc"][1:] if _is_field_or_position(step))
    return refusal(400, f"{place[:200] or 'The body'}: {problem['msg']}.")


def _is_field_or_position(step: str | int) -> bool:
    """Pydantic's locations also name the members of unions, such as `str` and `TextPart`."""
    return isinstance(step, int) or (step.isidentifier() and step.islower() and step != "str")
