"""`diptych search`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from diptych import console
from diptych.commands.config import IndexOptions, SearchOptions
from diptych.commands.index import update_index
from diptych.commands.loading import is_export, open_embedder, open_torch_model, require_same_space
from diptych.data.arguments import text_or_image
from diptych.data.media.images import ImageLike, UnreadableImageError, as_image_ref
from diptych.engine.config import MachineOptions
from diptych.errors import InputError
from diptych.exporters.exported_encoder import ExportedEncoder
from diptych.indexing.entries import Listed, entries_of_files, place_of
from diptych.indexing.manifest import Manifest
from diptych.indexing.queries import combined
from diptych.indexing.store import Hit, Index, Selection
from diptych.indexing.updating import Update
from diptych.methods.fusion.config import USUAL_SHORTLIST
from diptych.methods.fusion.shape import FUSION
from diptych.metrics.ranks import Embeddings
from diptych.models.base_encoder import BaseEncoder
from diptych.models.hubs import HubCorrection
from diptych.models.readability import unreadable_text_warnings
from diptych.options import as_list
from diptych.training.lineage import Name

if TYPE_CHECKING:
    from diptych.commands.torch_models import Model
    from diptych.methods.fusion.model import Fusion

Found = list[dict[str, Any]]
Terms = Sequence[ImageLike]


class Searcher:
    """An index with its model, for many searches. `search`, `add` and `remove` are public."""

    def __init__(self, index: Name | Index, model: Name | Model | None = None, **options: Any) -> None:
        """`model` is for one that has moved, or for its ONNX export. `options` are `device` and `precision`."""
        self.index = index if isinstance(index, Index) else Index(Path(index))
        self._machine = MachineOptions.parse(options)
        manifest = self.index.manifest
        folder = self.index.folder
        if not manifest.is_complete:
            console.warn(f"{folder} is unfinished. Run `diptych index` again to complete it.")
        self.model = open_embedder(model or manifest.find_model(folder), self._machine, [])
        require_same_space(self.model, manifest, folder)
        self._rerankers: dict[str, Fusion] = {}

    def search(self, query: ImageLike, **options: Any) -> Found:
        """A string is always text, so a file is a `Path`. `options` are flags of `diptych search`, such as `top`."""
        plus, minus = _terms(options)
        requested = SearchOptions.parse(options)
        requested.require("the searcher has its model already", False, "model", "device", "precision", "text", "image")
        return self.find(query, requested, plus, minus)

    def add(self, images: Name | Sequence[Name], columns: Sequence[Mapping[str, Any]] | None = None) -> dict[str, Any]:
        """Add files, each with its `columns`. Those of a known image are updated. Returns what `index` does."""
        listed = entries_of_files(as_list(images), columns)
        return update_index(self.index.folder, self.model, Update(listed, adds=True), IndexOptions(), "the images")

    def remove(self, paths: Name | Sequence[Name], *, prune: bool = False) -> dict[str, Any]:
        """Hide images, those in folders, or those of sources. `prune` erases them. Returns what `index` does."""
        removed = list(map(place_of, as_list(paths)))
        if not removed:
            raise InputError("Give the images, folders or sources to remove.")
        update = Update(Listed([]), removed=removed, prunes=prune)
        return update_index(self.index.folder, self.model, update, IndexOptions(), "the images")

    def find(self, query: ImageLike, options: SearchOptions, plus: Terms = (), minus: Terms = ()) -> Found:
        check_search(query, options, [*plus, *minus])
        embedding = combined(list(map(self._embed, [query, *plus])), list(map(self._embed, minus)))
        if options.rerank is None:
            hubs = hubs_for(self.model, options, [query, *plus, *minus])
            return list(
                map(described, self.index.search_past_hubs(embedding, options.top, selection_of(options), hubs))
            )
        if options.rerank not in self._rerankers:
            self._rerankers[options.rerank] = open_torch_model(FUSION, options.rerank, self._machine, [])
        fusion = self._rerankers[options.rerank]
        fusion.require_matching(options.rerank)
        return reranked_hits(self.index, embedding, str(query), fusion, options)

    def _embed(self, term: ImageLike) -> Embeddings:
        if not isinstance(term, str):
            return self.model.embed_images([as_image_ref(term)])[0]
        for note in unreadable_text_warnings(self.model, [term], "the query"):
            console.warn(note)
        return self.model.embed_texts([term])[0]


def hubs_for(model: object, options: SearchOptions, terms: Sequence[object]) -> HubCorrection | None:
    """It was fitted for texts."""
    is_corrected = options.hubs and isinstance(model, BaseEncoder) and all(isinstance(term, str) for term in terms)
    return cast(BaseEncoder, model).hubs if is_corrected else None


def _terms(options: dict[str, Any]) -> list[Terms]:
    """Takes `plus` and `minus` out, since they may hold what no flag can: paths as such, and images in memory."""
    given = (options.pop(name, None) for name in ("plus", "minus"))
    return [terms if isinstance(terms, list | tuple) else [] if terms is None else [terms] for terms in given]


def reranked_hits(
    index: Index, embedding: Embeddings, text: str, fusion: Fusion, options: SearchOptions, offset: int = 0
) -> Found:
    config = fusion.network.config
    weight = options.rerank_weight
    if weight is None and config.rerank_weight is not None:
        if config.regions.encoder_fingerprint != index.manifest.fingerprint:
            raise InputError(
                "The reranker's weight was fitted for another encoder than this index's. Fit one with `diptych eval "
                "MODEL DATA --rerank RERANKER --val PAIRS`, and give it as --rerank-weight."
            )
        weight = config.rerank_weight
        if weight == 0:
            console.warn("The reranker won nothing on its validation data, so the order stands. See --rerank-weight.")
    trained_shortlist = config.shortlist if config.protocol == "rerank" else None
    count = options.shortlist or max(options.top, trained_shortlist or USUAL_SHORTLIST)
    hits = index.search(embedding, max(count, offset + options.top), selection_of(options))
    if offset >= count:
        return list(map(described, hits[offset:]))
    try:
        logits = fusion.match([hit.content for hit in hits[:count]], [text])[:, 0].tolist()
    except UnreadableImageError as error:
        raise InputError(f"{error} Run `diptych index` again.") from error
    if weight is None:
        console.note("The reranker has no fitted weight, so it ranks alone. See --rerank-weight.")
    reranked = [
        described(replace(hit, score=logit if weight is None else hit.score + weight * logit))
        | {"cosine": round(hit.score, 6), "logit": round(logit, 6)}
        for hit, logit in zip(hits[:count], logits, strict=True)
    ]
    reranked.sort(key=lambda hit: -hit["score"])
    return [*reranked, *map(described, hits[count:])][offset : offset + options.top]


def search(index: Name, query: ImageLike, **options: Any) -> dict[str, Any]:
    """Find images by a text or by an image. Returns what `diptych search --json` prints."""
    model = options.pop("model") if hasattr(options.get("model"), "KIND") else None
    plus, minus = (
        [text_or_image(term, bool(options.get("text")), False) for term in terms] for terms in _terms(options)
    )
    requested = SearchOptions.parse(options)
    query = text_or_image(query, requested.text, requested.image)
    check_search(query, requested, [*plus, *minus])
    folder = Path(index)
    model = model or requested.model or Manifest.read(folder).find_model(folder)
    machine = {"device": requested.device, "precision": requested.precision}
    if is_export(model):
        model = cast(ExportedEncoder, open_embedder(model, requested, []))
        model.open_ahead("text" if isinstance(query, str) else "image")  # It loads while LanceDB is imported.
        machine = {}  # The export has taken them.
    store = Index(folder)
    store.sql_for(selection_of(requested))  # A wrong condition should not wait for the model.
    searcher = Searcher(store, model, **machine)
    return {"hits": searcher.find(query, requested, plus, minus)}


def check_search(query: object, options: SearchOptions, others: Sequence[object] = ()) -> None:
    """`others` are what is added to the query or subtracted from it."""
    options.require("it belongs to --rerank", options.rerank, "shortlist", "rerank_weight")
    options.require("a reranker needs a text to search by", isinstance(query, str), "rerank")
    options.require("a reranker reads one text", not others, "rerank")
    options.require("a reranker starts from the plain cosines", not options.rerank, "hubs")
    if any(isinstance(term, str) and not term.strip() for term in (query, *others)):
        raise InputError("The query is empty. Give a text or an image.")


def selection_of(options: SearchOptions) -> Selection:
    return Selection(options.where, options.min_score, options.distinct, options.copies, options.exact)


def described(hit: Hit) -> dict[str, Any]:
    return {
        "image": hit.image,
        "score": round(hit.score, 6),
        "columns": hit.columns,
        "id": hit.key,
        "copies": hit.copies,
    }
