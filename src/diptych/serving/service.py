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
from diptych.commands.search import Found, check_search, described, hubs_for, selection_of
from diptych.commands.served import best_answers, search_and_rerank
from diptych.data.media.images import ImageRef
from diptych.data.text.templates import fill
from diptych.errors import InputError
from diptych.indexing.embedding import Embed
from diptych.indexing.queries import combined
from diptych.metrics.ranks import Embeddings
from diptych.models.base_encoder import BaseEncoder
from diptych.models.decoding_options import DecodingOptions
from diptych.models.labelling import best_first, check_labels, embed_classes, label_scores
from diptych.models.readability import unreadable_text_warnings
from diptych.models.tagging import NOUNS, tag_scores
from diptych.serving import schemas
from diptych.serving.abilities import EmbeddingModel
from diptych.serving.images import image_in, thumbnail
from diptych.serving.registry import ModelRegistry, ServedIndex, ServedModel
from diptych.serving.worker import Worker
from diptych.training.opening import asked_with

Value = TypeVar("Value")
_READ_THREADS = 4
_THUMBNAIL_THREADS = 2
_MOST_THUMBNAILS = 256
_LABEL_LISTS_KEPT = 16
_INDEXED_AT_ONCE = 8


@dataclass(frozen=True)
class EmbeddedText:
    embedding: Embeddings
    tokens: int
    is_cut: bool


class Service:
    def __init__(self, registry: ModelRegistry, batch_size: int) -> None:
        self.registry = registry
        self.worker = Worker(batch_size)
        self._read_pool = ThreadPoolExecutor(_READ_THREADS)
        self._thumbnail_pool = ThreadPoolExecutor(_THUMBNAIL_THREADS)
        self._pending_thumbnails = 0
        self._label_lists = OrderedDict[tuple[str, ...], tuple[Embeddings, list[str]]]()

    def start(self) -> None:
        for served in self.registry.indexes.values():
            if served.data is not None:
                served.filling.start(partial(served.data.fill, partial(self._in_turns, served)))

    def close(self) -> None:
        for served in self.registry.indexes.values():
            served.filling.stop()
        self._read_pool.shutdown(cancel_futures=True)
        self._thumbnail_pool.shutdown(cancel_futures=True)
        self.worker.close()

    def _in_turns(self, served: ServedIndex, embed: Embed) -> Embed:
        """A few images at a time, so that a search never waits long for the worker."""
        size = min(self.worker.batch_size, _INDEXED_AT_ONCE)

        def embed_in_turns(images: list[ImageRef]) -> Embeddings:
            rows: list[Embeddings] = []
            for start in range(0, len(images), size):
                served.filling.check()
                batch = images[start : start + size]
                rows += self.worker.submit(embed, lambda batch: list(embed(list(batch))), batch).result()
            return np.stack(rows)

        return embed_in_turns

    async def read(self, function: Callable[..., Value], *arguments: Any) -> Value:
        return await asyncio.wrap_future(self._read_pool.submit(function, *arguments))

    async def image(self, image: str | schemas.Indexed) -> ImageRef:
        return await self.read(image_in, image, self.registry)

    async def thumbnail(self, image: str | schemas.Indexed, side: int) -> bytes:
        """A page asks for dozens at once, so they wait apart from the searches."""
        if self._pending_thumbnails >= _MOST_THUMBNAILS:
            raise HTTPException(429, "Too many images are waiting. Try again shortly", {"Retry-After": "1"})
        self._pending_thumbnails += 1
        try:
            future = self._thumbnail_pool.submit(lambda: thumbnail(image_in(image, self.registry), side))
            return await asyncio.wrap_future(future)
        finally:
            self._pending_thumbnails -= 1

    async def embed_texts(self, served: ServedModel, texts: Sequence[str]) -> list[EmbeddedText]:
        return await self.worker.batched((served.name, "texts"), partial(_embed_texts, embedder_of(served)), texts)

    async def embed_classes(
        self, served: ServedModel, labels: Sequence[str], templates: Sequence[str]
    ) -> tuple[Embeddings, list[EmbeddedText]]:
        """With the sentences that they are the means of."""
        prompts = [fill(template, label) for label in labels for template in templates]
        embedded = await self.embed_texts(served, prompts)
        by_prompt = {prompt: text.embedding for prompt, text in zip(prompts, embedded, strict=True)}
        classes = embed_classes(lambda batch: np.stack([by_prompt[prompt] for prompt in batch]), labels, templates)
        return classes, embedded

    async def _unread(self, served: ServedModel, texts: Sequence[str], what: str) -> list[str]:
        return await asyncio.to_thread(unreadable_text_warnings, served.model, texts, what)

    async def embed_images(self, served: ServedModel, images: Sequence[str | schemas.Indexed]) -> list[Embeddings]:
        image_refs = [await self.image(image) for image in images]
        model = embedder_of(served)
        return await self.worker.batched(
            (served.name, "images"), lambda batch: list(model.embed_images(batch)), image_refs
        )

    async def embed(self, request: schemas.EmbedRequest) -> schemas.Vectors:
        served = self.registry.model(request.model, "embed")
        if not request.texts and not request.images:
            raise InputError("Give texts, images or both.")
        texts = await self.embed_texts(served, request.texts)
        images = await self.embed_images(served, request.images)
        return schemas.Vectors(
            texts=[text.embedding.tolist() for text in texts],
            images=[embedding.tolist() for embedding in images],
            notes=cut_notes(texts),
        )

    async def search(self, request: schemas.SearchRequest) -> schemas.Hits:
        served = self.registry.index(request.index)
        options = SearchOptions.parse(request.model_dump(exclude={"index", "text", "image", "plus", "minus", "offset"}))
        if (request.text is None) == (request.image is None):
            raise InputError("Give either a text or an image to search by.")
        first = (
            schemas.ImageTerm(image=request.image)
            if request.image is not None
            else schemas.TextPart(text=str(request.text))
        )
        terms = [first, *request.plus, *request.minus]
        query, *others = (term.text if isinstance(term, schemas.TextPart) else term for term in terms)
        check_search(query, options, others)
        embeddings = []
        notes: list[str] = []
        for term in terms:
            if isinstance(term, schemas.TextPart):
                (text,) = await self.embed_texts(served.embedder, [term.text])
                embeddings.append(text.embedding)
                notes += cut_notes([text]) + await self._unread(served.embedder, [term.text], "the query")
            else:
                embeddings.append(await self._image_embedding(served, term.image))
        embedding = combined(embeddings[: 1 + len(request.plus)], embeddings[1 + len(request.plus) :])
        index = served.store
        if request.rerank is None:
            hubs = hubs_for(served.embedder.model, options, [query, *others])
            selection = selection_of(options)
            hits = await self.read(index.search_past_hubs, embedding, options.top, selection, hubs, request.offset)
            results: Found = list(map(described, hits))
        else:
            reranker = self.registry.model(request.rerank, "rerank").model
            reranking = partial(
                search_and_rerank, index, embedding, str(request.text), reranker, options, request.offset
            )
            results, warnings = await self.worker.alone(reranking)
            notes += warnings
        return schemas.Hits(index=served.name, hits=as_unicode(results), notes=notes)

    async def classify(self, request: schemas.ClassifyRequest) -> schemas.Labels:
        served = self.registry.model(request.model, "classify")
        model = served.model
        assert isinstance(model, BaseEncoder)
        labels = tuple(model.labels_or_own(request.labels))
        head = model.head
        check_labels(labels, request.multi_label or bool(head and head.is_multi_label))
        (embedding,) = await self.embed_images(served, [request.image])
        if head is not None:
            head.check(labels, request.multi_label, None)
            is_unfamiliar = bool(head.is_unfamiliar(embedding[None])[0])
            notes = ["This image is unlike every class, so it gets no label."] if is_unfamiliar else []
            scores = best_first(labels, head.scores(embedding[None], labels)[0])
            return schemas.Labels(scores=scores, unfamiliar=is_unfamiliar, notes=notes)
        classes, notes = await self._classes(served, labels)
        if request.multi_label:
            nouns, _ = await self._classes(served, NOUNS)
            rows = tag_scores(embedding[None], classes, nouns)
        else:
            rows = label_scores(embedding[None], classes, model.label_scale)
        return schemas.Labels(scores=best_first(labels, rows[0]), notes=notes)

    async def caption(self, request: schemas.CaptionRequest) -> schemas.Caption:
        served = self.registry.model(request.model, "caption")
        options = DecodingOptions.parse({"lang": request.lang})
        model = asked_with(served.model, None, request.instruction)
        write = partial(model.captions_of, options=options)
        image = await self.image(request.image)
        (text,) = await self.worker.batched((served.name, options, request.instruction), write, [image])
        return schemas.Caption(text=text)

    async def ask(self, request: schemas.AskRequest) -> schemas.Answers:
        model = asked_with(self.registry.model(request.model, "ask").model, None, request.instruction)
        image = await self.image(request.image)
        best, notes = await self.worker.alone(
            partial(best_answers, model, image, request.text, request.choices, request.top)
        )
        answers = [schemas.Answer(answer=answer, confidence=confidence) for answer, confidence in best]
        return schemas.Answers(**answers[0].model_dump(), answers=answers, notes=notes)

    async def _classes(self, served: ServedModel, labels: Sequence[str]) -> tuple[Embeddings, list[str]]:
        """The labels' embeddings and notes. They are cached, since users try many images on the same list."""
        assert isinstance(served.model, BaseEncoder)
        key = (served.name, *labels)
        templates = served.model.templates
        if (stored := served.model.stored_classes(labels, templates)) is not None:
            return stored, []
        entry = self._label_lists.pop(key, None)
        if entry is None:
            classes, embedded = await self.embed_classes(served, labels, templates)
            notes = cut_notes(embedded) + await self._unread(served, labels, "the labels")
            entry = classes, notes
        self._label_lists[key] = entry
        while len(self._label_lists) > _LABEL_LISTS_KEPT:
            self._label_lists.popitem(last=False)
        return entry

    async def _image_embedding(self, served: ServedIndex, image: str | schemas.Indexed) -> Embeddings:
        """An id stands for the content, so any index that has the image has its embedding."""
        if isinstance(image, schemas.Indexed):
            self.registry.index(image.index or served.name)
            if stored := await self.read(served.store.lookup, image.id):
                return stored[1]
        return (await self.embed_images(served.embedder, [image]))[0]


def cut_notes(texts: Sequence[EmbeddedText]) -> list[str]:
    cut = sum(text.is_cut for text in texts)
    if not cut:
        return []
    return [f"{cut:,} of {len(texts):,} texts were too long for the model, and lost their ends."]


def as_unicode(content: Any) -> Any:
    """Replaces what cannot be encoded: a file's name need not be valid Unicode."""
    return json.loads(json.dumps(content, ensure_ascii=False).encode(errors="replace"))


def embedder_of(served: ServedModel) -> EmbeddingModel:
    assert isinstance(served.model, EmbeddingModel)
    return served.model


def _embed_texts(model: EmbeddingModel, texts: Sequence[str]) -> list[EmbeddedText]:
    rows = zip(model.embed_texts(texts), model.count_tokens(texts), strict=True)
    return [
        EmbeddedText(embedding, min(count, model.most_tokens), count > model.most_tokens) for embedding, count in rows
    ]
