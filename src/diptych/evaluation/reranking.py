"""Recall of a model that reads a text and an image together, and so can rank only a few for each query.

Shapes: Q queries with K candidates each. Texts and images are named by a row that has them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from diptych.data.dataset import Dataset, Sample
from diptych.evaluation.scores import NO_SEARCHES, Embedder, Scores, mean_of, scores_of, tally_hits
from diptych.metrics.ranks import TIE_TOLERANCE, Embeddings, Indices, best_ranks, numbered

Protocol = Literal["rerank", "quick", "full"]
PairScores = Callable[[Indices, Indices], Embeddings]  # of the texts of some rows with the images of others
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
        if self.logits is None or self.cosines is None:
            return np.asarray(self.logits if self.cosines is None else self.cosines)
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
        for way, step in zip(_WAYS, (1, -1), strict=True):
            (queries, among), own = (texts, images)[::step], links[:, ::step]
            cosines, ranks = None, None
            if embeddings:
                asking, answering = embeddings[::step]
                cosines, places = _nearest(asking, answering, min(count, len(among)))
                ranks = best_ranks(asking, answering, own)
            elif protocol == "quick":
                places = _following(own, count)
            else:
                places = np.broadcast_to(np.arange(len(among)), (len(queries), len(among)))
            candidates = np.broadcast_to(among, places.shape) if protocol == "full" else among[places]
            lists.append(Shortlists(language, way, queries, candidates, _are_true(own, places), cosines, ranks))
    return lists


def with_logits(lists: Sequence[Shortlists], score: PairScores, protocol: Protocol) -> list[Shortlists]:
    scored = []
    for by_text, by_image in zip(lists[::2], lists[1::2], strict=True):
        if protocol == "full":
            step, texts = max(1, _PAIRS_AT_ONCE // len(by_text.queries)), by_text.queries
            blocks = (by_image.queries[start : start + step] for start in range(0, len(by_image.queries), step))
            second = np.concatenate([score(np.tile(texts, len(one)), one.repeat(len(texts))) for one in blocks])
            first = second.reshape(-1, len(texts)).T
        else:
            # In one call, so that a pair which both directions list is read once.
            texts = np.append(by_text.queries.repeat(by_text.candidates.shape[1]), by_image.candidates)
            images = np.append(by_text.candidates, by_image.queries.repeat(by_image.candidates.shape[1]))
            first, second = np.split(score(texts, images), [by_text.candidates.size])
        scored += [
            replace(one, logits=own.reshape(one.candidates.shape))
            for one, own in ((by_text, first), (by_image, second))
        ]
    return scored


def score_shortlists(
    dataset: Dataset,
    lists: Sequence[Shortlists],
    weight: float = 0.0,
    shown: Callable[[Sample], str] = lambda sample: sample.caption,
) -> Scores:
    """With several languages, each is scored apart, and the plain names hold their mean."""
    place = dataset.places
    owners = np.array([place[sample.image.key] for sample in dataset.samples])
    ranks, languages = [one.ranks(weight) for one in lists], list(dict.fromkeys(one.language for one in lists))
    each = {
        (one.language, one.way, depth): tally_hits(own <= depth, owners[one.queries], len(place))
        for one, own in zip(lists, ranks, strict=True)
        for depth in (1, 5, 10)
    }
    tallies = {}
    for part, own in [("", languages), *((f"{one or 'other'}/", [one]) for one in languages if len(languages) > 1)]:
        for name, depths in (("mean_r1", (1,)), ("mean_recall", (1, 5, 10))):
            tallies[part + name] = mean_of(each[one, way, depth] for one in own for way in _WAYS for depth in depths)
        for way, depth in ((way, depth) for way in _WAYS for depth in (1, 5, 10)):
            tallies[f"{part}{way}_r{depth}"] = mean_of(each[one, way, depth] for one in own)
    first, samples = lists[0], dataset.samples
    best = np.take_along_axis(first.candidates, np.argsort(-first.scores(weight), axis=1, kind="stable")[:, :10], 1)
    query = {samples[row].caption: number for number, row in enumerate(first.queries)}
    links = np.array(
        [(query[one.caption], owner) for one, owner in zip(samples, owners, strict=True) if one.caption in query]
    )
    texts = [shown(samples[row]) for row in first.queries]
    searches = replace(NO_SEARCHES, images=dataset.images, texts=texts, links=links, ranks=ranks[0], best=owners[best])
    rows = [
        {
            "text": shown(samples[row]),
            "image": samples[row].image.source,
            "rank": int(rank),
            "found": samples[found].image.source,
        }
        for one, own in zip(lists[::2], ranks[::2], strict=True)
        for row, rank, found in zip(
            one.queries, own, one.candidates[np.arange(len(own)), one.scores(weight).argmax(1)], strict=True
        )
    ]
    return scores_of(tallies, {"texts": len(rows), "images": len(place)}, searches=searches, predictions=rows)


def _distinct(rows: Sequence[int], keys: Sequence[str]) -> tuple[Indices, Indices]:
    """The first row of each key, and each row's place among these."""
    places = numbered(keys)
    return np.array(rows)[np.unique(places, return_index=True)[1]], places


def _nearest(asking: Embeddings, answering: Embeddings, count: int) -> tuple[Embeddings, Indices]:
    queries, among = torch.from_numpy(asking), torch.from_numpy(answering)
    found = [(block @ among.T).topk(count, dim=1) for block in queries.split(max(1, _PAIRS_AT_ONCE // len(among)))]
    return torch.cat([one.values for one in found]).numpy(), torch.cat([one.indices for one in found]).numpy()


def _following(links: Indices, count: int) -> Indices:
    """Each query's first true candidate, and those of the next queries that differ from it."""
    firsts = links[np.unique(links[:, 0], return_index=True)[1], 1]
    ring, starts = np.unique(firsts, return_inverse=True)
    return np.asarray(ring[(starts[:, None] + np.arange(min(count, len(ring)))) % len(ring)])


def _are_true(links: Indices, places: Indices) -> NDArray[np.bool_]:
    width = int(links[:, 1].max()) + 1
    pairs, step = links[:, 0] * width + links[:, 1], max(1, _PAIRS_AT_ONCE // places.shape[1])
    blocks = (np.arange(start, min(start + step, len(places))) for start in range(0, len(places), step))
    return np.concatenate([np.isin(rows[:, None] * width + places[rows], pairs) for rows in blocks])
