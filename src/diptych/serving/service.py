"""What the routes do. Models run in the worker, and files and indexes are read in a few other threads."""

import asyncio
import json
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from starlette.exceptions import HTTPException

from diptych.commands.config import SearchOptions
from diptych.commands.search import Found, check_search, described, reranked_hits, selection_of
from diptych.data.media.images import ImageRef
from diptych.data.text.templates import fill
from diptych.errors import InputError
from diptych.methods.caption.model import Captioner
from diptych.methods.fusion.model import Fusion
from diptych.methods.ground.model import Grounded
from diptych.metrics.ranks import Embeddings
from diptych.models.decoding_options import DecodingOptions
from diptych.models.encoder import Encoder
from diptych.models.labelling import check_labels, embed_classes, label_scores
from diptych.models.readability import unread_notes
from diptych.models.tagging import NOUNS, tag_scores
from diptych.serving import schemas
from diptych.serving.images import image_in, thumbnail
from diptych.serving.registry import ModelRegistry, ServedIndex, ServedModel
from diptych.serving.worker import Worker

Value = TypeVar("Value")
_READERS, _DRAWERS, _MOST_THUMBNAILS, _LABEL_LISTS_KEPT = 4, 2, 256, 16


@dataclass(frozen=True)
class EmbeddedText:
    embedding: Embeddings
    tokens: int
    is_cut: bool


class Service:
    def __init__(self, shelf: ModelRegistry, batch_size: int) -> None:
        self.shelf, self.worker, self._readers = shelf, Worker(batch_size), ThreadPoolExecutor(_READERS)
        self._drawers, self._thumbnails = ThreadPoolExecutor(_DRAWERS), 0
        self._label_lists = OrderedDict[tuple[str, ...], tuple[Embeddings, list[str]]]()

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._drawers.shutdown(cancel_futures=True)
        self.worker.close()

    async def read(self, function: Callable[..., Value], *arguments: Any) -> Value:
        return await asyncio.wrap_future(self._readers.submit(function, *arguments))

    async def image(self, image: str | schemas.Indexed) -> ImageRef:
        return await self.read(image_in, image, self.shelf)

    async def thumbnail(self, image: schemas.Indexed, side: int) -> bytes:
        """A page asks for dozens at once, so they wait apart from the searches."""
        if self._thumbnails >= _MOST_THUMBNAILS:
            raise HTTPException(429, "Too many images are waiting. Try again shortly", {"Retry-After": "1"})
        self._thumbnails += 1
        try:
            return await asyncio.wrap_future(self._drawers.submit(lambda: thumbnail(image_in(image, self.shelf), side)))
        finally:
            self._thumbnails -= 1

    async def embed_texts(self, served: ServedModel, texts: Sequence[str]) -> list[EmbeddedText]:
        return await self.worker.batched((served.name, "texts"), partial(_embed_texts, _embedder(served)), texts)

    async def _unread(self, served: ServedModel, texts: Sequence[str], what: str) -> list[str]:
        return await asyncio.to_thread(unread_notes, served.model, texts, what)

    async def embed_images(self, served: ServedModel, images: Sequence[str | schemas.Indexed]) -> list[Embeddings]:
        image_refs, model = [await self.image(image) for image in images], _embedder(served)
        return await self.worker.batched(
            (served.name, "pictures"), lambda own: list(model.embed_images(own)), image_refs
        )

    async def embed(self, request: schemas.EmbedRequest) -> schemas.Vectors:
        served = self.shelf.model(request.model, "embed")
        if not request.texts and not request.images:
            raise InputError("Give texts, images or both.")
        texts, images = await self.embed_texts(served, request.texts), await self.embed_images(served, request.images)
        embeddings = [one.embedding.tolist() for one in texts]
        return schemas.Vectors(texts=embeddings, images=[one.tolist() for one in images], notes=cut_notes(texts))

    async def search(self, request: schemas.SearchRequest) -> schemas.Hits:
        served, notes = self.shelf.index(request.index), list[str]()
        settings = SearchOptions.parse(request.model_dump(exclude={"index", "text", "image"}))
        if request.text is not None and request.image is None:
            check_search(request.text, settings)
            (text,) = await self.embed_texts(served.embedder, [request.text])
            embedding, notes = (
                text.embedding,
                cut_notes([text]) + await self._unread(served.embedder, [request.text], "the query"),
            )
        elif request.image is not None and request.text is None:
            settings.require("a reranker needs a text to search by", False, "rerank")
            embedding = await self._image_embedding(served, request.image)
        else:
            raise InputError("Give either a text or an image to search by.")
        index = served.store
        if request.rerank is None:
            hits = await self.read(index.search, embedding, settings.top, selection_of(settings))
            found: Found = list(map(described, hits))
        else:
            fusion = self.shelf.model(request.rerank, "rerank").model
            assert isinstance(fusion, Fusion)
            reranking = partial(reranked_hits, index, embedding, str(request.text), fusion, settings)
            found, warnings = await self.worker.alone(reranking)
            notes += warnings
        return schemas.Hits(index=served.name, hits=as_unicode(found), notes=notes)

    async def classify(self, request: schemas.ClassifyRequest) -> schemas.Labels:
        served, labels = self.shelf.model(request.model, "classify"), tuple(request.labels)
        check_labels(labels, request.multi_label)
        model = served.model
        assert isinstance(model, Encoder)
        (embedding,) = await self.embed_images(served, [request.image])
        classes, notes = await self._classes(served, labels)
        if request.multi_label:
            scores = tag_scores(embedding[None], classes, (await self._classes(served, NOUNS))[0])[0].tolist()
        else:
            scores = label_scores(embedding[None], classes, model.model.label_scale)[0].tolist()
        return schemas.Labels(
            scores=dict(sorted(zip(labels, scores, strict=True), key=lambda one: -one[1])), notes=notes
        )

    async def caption(self, request: schemas.CaptionRequest) -> schemas.Caption:
        served, options = self.shelf.model(request.model, "caption"), DecodingOptions.parse({"lang": request.lang})
        model = served.model
        assert isinstance(model, Captioner | Grounded)
        write, image = partial(model.captions_of, options=options), await self.image(request.image)
        return schemas.Caption(text=(await self.worker.batched((served.name, options), write, [image]))[0])

    async def ask(self, request: schemas.AskRequest) -> schemas.Answers:
        model, image = self.shelf.model(request.model, "ask").model, await self.image(request.image)
        assert isinstance(model, Fusion | Grounded)
        options: dict[str, Any] = {"top": request.top} if isinstance(model, Fusion) else {}
        best, notes = await self.worker.alone(
            lambda: model.ask(image, request.text, choices=request.choices, **options)
        )
        answers = [schemas.Answer(answer=answer, confidence=confidence) for answer, confidence in best[: request.top]]
        return schemas.Answers(**answers[0].model_dump(), answers=answers, notes=notes)

    async def _classes(self, served: ServedModel, labels: Sequence[str]) -> tuple[Embeddings, list[str]]:
        """With their notes. Users try many images on one list."""
        assert isinstance(served.model, Encoder)
        key, templates = (served.name, *labels), served.model.model.templates
        if (found := self._label_lists.pop(key, None)) is None:
            sentences = [fill(template, label) for label in labels for template in templates]
            texts = dict(zip(sentences, embedded := await self.embed_texts(served, sentences), strict=True))
            classes = embed_classes(lambda own: np.stack([texts[one].embedding for one in own]), labels, templates)
            found = classes, cut_notes(embedded) + await self._unread(served, labels, "the labels")
        self._label_lists[key] = found
        while len(self._label_lists) > _LABEL_LISTS_KEPT:
            self._label_lists.popitem(last=False)
        return found

    async def _image_embedding(self, served: ServedIndex, image: str | schemas.Indexed) -> Embeddings:
        """An id stands for the content, so any index that has the image has its embedding."""
        if isinstance(image, schemas.Indexed):
            self.shelf.index(image.index or served.name)
            if found := await self.read(served.store.lookup, image.id):
                return found[1]
        return (await self.embed_images(served.embedder, [image]))[0]


def cut_notes(texts: Sequence[EmbeddedText]) -> list[str]:
    cut = sum(one.is_cut for one in texts)
    return [f"{cut:,} of {len(texts):,} texts were too long for the model, and lost their ends."] * bool(cut)


def as_unicode(content: Any) -> Any:
    """A file's name need not be text."""
    return json.loads(json.dumps(content, ensure_ascii=False).encode(errors="replace"))


def _embedder(served: ServedModel) -> Encoder | Grounded:
    assert isinstance(served.model, Encoder | Grounded)
    return served.model


def _embed_texts(model: Encoder | Grounded, texts: Sequence[str]) -> list[EmbeddedText]:
    rows = zip(model.embed_texts(texts), model.count_tokens(texts), strict=True)
    return [
        EmbeddedText(embedding, min(count, model.most_tokens), count > model.most_tokens) for embedding, count in rows
    ]
