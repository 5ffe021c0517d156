"""Recall of a model that reads a text and an image together, and so can rank only a few for each query.

Shapes: Q queries with K candidates each. Texts and images are named by a row that has them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from diptych.data.dataset import Dataset, Sample
from diptych.evaluation.scores import NO_SEARCHES, Embedder, Scores, mean_of, scores_of, tally_hits
from diptych.metrics.bootstrap import Tally
from diptych.metrics.ranks import TIE_TOLERANCE, Embeddings, Indices, best_ranks, numbered

Protocol = Literal["rerank", "quick", "full"]
PairScores = Callable[[Indices, Indices], Embeddings]  # of the texts of some rows with the images of others
_DEPTHS = (1, 5, 10)
_WAYS = ("text_to_image", "image_to_text")
_PAIRS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Shortlists:
    """One direction in one language."""

    language: str
    way: str
    queries: Indices  # [Q] rows
    candidates: Indices  # [Q,K] rows
    is_true: NDArray[np.bool_]  # [Q,K]
    cosines: Embeddings | None = None  # [Q,K] of the first stage
    first_ranks: Indices | None = None  # [Q] among all, which stand if no true candidate is listed
    logits: Embeddings | None = None  # [Q,K]

    def scores(self, weight: float) -> Embeddings:
        if self.cosines is None:
            return np.asarray(self.logits)
        if self.logits is None:
            return np.asarray(self.cosines)
        return np.asarray(self.cosines + np.float32(weight) * self.logits)

    def ranks(self, weight: float) -> Indices:
        """From 1. A tie with a wrong candidate counts against the true one."""
        scores = self.scores(weight)
        best = np.where(self.is_true, scores, -np.inf).max(1, keepdims=True)
        ranks = 1 + (~self.is_true & ~(scores < best - TIE_TOLERANCE)).sum(1)
        if self.first_ranks is None:
            return np.asarray(ranks)
        return np.where(self.first_ranks <= self.candidates.shape[1], ranks, self.first_ranks)


def shortlists(dataset: Dataset, protocol: Protocol, count: int, first_stage: Embedder | None) -> list[Shortlists]:
    """`rerank` lists the first stage's best, `quick` a true one and those that follow it, and `full` all."""
    languages: dict[str, list[int]] = {}
    for row, sample in enumerate(dataset.samples):
        languages.setdefault(sample.details.language, []).append(row)
    lists = []
    for language, rows in languages.items():
        samples = [dataset.samples[row] for row in rows]
        texts, of_text = _distinct(rows, [sample.caption for sample in samples])
        images, of_image = _distinct(rows, [sample.image.key for sample in samples])
        links = np.unique(np.stack([of_text, of_image], axis=1), axis=0)
        embeddings = []
        if protocol == "rerank" and first_stage is not None:
            embeddings.append(first_stage.embed_texts([dataset.samples[row].caption for row in texts]))
            embeddings.append(first_stage.embed_images([dataset.samples[row].image for row in images]))
        for way, step in zip(_WAYS, (1, -1), strict=True):  # -1 swaps the roles of texts and images
            queries, gallery = (texts, images)[::step]
            true_pairs = links[:, ::step]
            cosines = None
            ranks = None
            if embeddings:
                query_embeddings, gallery_embeddings = embeddings[::step]
                cosines, places = _nearest(query_embeddings, gallery_embeddings, min(count, len(gallery)))
                ranks = best_ranks(query_embeddings, gallery_embeddings, true_pairs)
            elif protocol == "quick":
                places = _following(true_pairs, count)
            else:
                places = np.broadcast_to(np.arange(len(gallery)), (len(queries), len(gallery)))
            candidates = np.broadcast_to(gallery, places.shape) if protocol == "full" else gallery[places]
            lists.append(Shortlists(language, way, queries, candidates, _are_true(true_pairs, places), cosines, ranks))
    return lists


def with_logits(lists: Sequence[Shortlists], score: PairScores, protocol: Protocol) -> list[Shortlists]:
    scored = []
    for by_text, by_image in zip(lists[::2], lists[1::2], strict=True):
        if protocol == "full":
            texts = by_text.queries
            step = max(1, _PAIRS_AT_ONCE // len(texts))
            blocks = (by_image.queries[start : start + step] for start in range(0, len(by_image.queries), step))
            image_logits = np.concatenate(
                [score(np.tile(texts, len(block)), block.repeat(len(texts))) for block in blocks]
            )
            text_logits = image_logits.reshape(-1, len(texts)).T
        else:
            # In one call, so that a pair which both directions list is read once.
            texts = np.append(by_text.queries.repeat(by_text.candidates.shape[1]), by_image.candidates)
            images = np.append(by_text.candidates, by_image.queries.repeat(by_image.candidates.shape[1]))
            text_logits, image_logits = np.split(score(texts, images), [by_text.candidates.size])
        scored.append(replace(by_text, logits=text_logits.reshape(by_text.candidates.shape)))
        scored.append(replace(by_image, logits=image_logits.reshape(by_image.candidates.shape)))
    return scored


def score_shortlists(
    dataset: Dataset,
    lists: Sequence[Shortlists],
    weight: float = 0.0,
    shown: Callable[[Sample], str] = lambda sample: sample.caption,
) -> Scores:
    """With several languages, each is scored apart, and the plain names hold their mean."""
    samples = dataset.samples
    place = dataset.places
    owners = np.array([place[sample.image.key] for sample in samples])
    ranks = [shortlist.ranks(weight) for shortlist in lists]
    tallies = _recall_tallies(lists, ranks, owners, len(place))

    # The report's examples are the first language's text queries.
    first = lists[0]
    best = np.take_along_axis(first.candidates, np.argsort(-first.scores(weight), axis=1, kind="stable")[:, :10], 1)
    query = {samples[row].caption: number for number, row in enumerate(first.queries)}
    links = np.array(
        [
            (query[sample.caption], owner)
            for sample, owner in zip(samples, owners, strict=True)
            if sample.caption in query
        ]
    )
    texts = [shown(samples[row]) for row in first.queries]
    searches = replace(NO_SEARCHES, images=dataset.images, texts=texts, links=links, ranks=ranks[0], best=owners[best])

    rows = []
    for by_text, text_ranks in zip(lists[::2], ranks[::2], strict=True):
        top_rows = by_text.candidates[np.arange(len(text_ranks)), by_text.scores(weight).argmax(1)]
        for row, rank, top_row in zip(by_text.queries, text_ranks, top_rows, strict=True):
            rows.append(
                {
                    "text": shown(samples[row]),
                    "image": samples[row].image.source,
                    "rank": int(rank),
                    "found": samples[top_row].image.source,
                }
            )
    return scores_of(tallies, {"texts": len(rows), "images": len(place)}, searches=searches, predictions=rows)


def _recall_tallies(
    lists: Sequence[Shortlists], ranks: Sequence[Indices], owners: Indices, images: int
) -> dict[str, Tally]:
    recalls = {
        (shortlist.language, shortlist.way, depth): tally_hits(query_ranks <= depth, owners[shortlist.queries], images)
        for shortlist, query_ranks in zip(lists, ranks, strict=True)
        for depth in _DEPTHS
    }
    all_languages = list(dict.fromkeys(shortlist.language for shortlist in lists))
    groups = [("", all_languages)]
    if len(all_languages) > 1:
        groups += [(f"{language or 'other'}/", [language]) for language in all_languages]
    tallies = {}
    for prefix, languages in groups:
        for name, depths in (("mean_r1", (1,)), ("mean_recall", _DEPTHS)):
            tallies[prefix + name] = mean_of(recalls[key] for key in product(languages, _WAYS, depths))
        for way, depth in product(_WAYS, _DEPTHS):
            tallies[f"{prefix}{way}_r{depth}"] = mean_of(recalls[language, way, depth] for language in languages)
    return tallies


def _distinct(rows: Sequence[int], keys: Sequence[str]) -> tuple[Indices, Indices]:
    """The first row of each key, and each row's place among these."""
    places = numbered(keys)
    return np.array(rows)[np.unique(places, return_index=True)[1]], places


def _nearest(queries: Embeddings, gallery: Embeddings, count: int) -> tuple[Embeddings, Indices]:
    blocks = torch.from_numpy(queries).split(max(1, _PAIRS_AT_ONCE // len(gallery)))
    tops = [(block @ torch.from_numpy(gallery).T).topk(count, dim=1) for block in blocks]
    return torch.cat([top.values for top in tops]).numpy(), torch.cat([top.indices for top in tops]).numpy()


def _following(links: Indices, count: int) -> Indices:
    """Each query's first true candidate, and those of the next queries that differ from it."""
    firsts = links[np.unique(links[:, 0], return_index=True)[1], 1]
    ring, starts = np.unique(firsts, return_inverse=True)
    return np.asarray(ring[(starts[:, None] + np.arange(min(count, len(ring)))) % len(ring)])


def _are_true(links: Indices, places: Indices) -> NDArray[np.bool_]:
    width = int(links[:, 1].max()) + 1
    pairs = links[:, 0] * width + links[:, 1]
    step = max(1, _PAIRS_AT_ONCE // places.shape[1])
    blocks = (np.arange(start, min(start + step, len(places))) for start in range(0, len(places), step))
    return np.concatenate([np.isin(rows[:, None] * width + places[rows], pairs) for rows in blocks])
