"""Recall and rank, from text to image and back."""

from typing import Literal

import numpy as np

from diptych.data.dataset import Dataset
from diptych.evaluation.scores import Choices, Embedder, Scores, Searches, mean_of, tally_hits
from diptych.metrics.ranks import Embeddings, best_ranks
from diptych.models.hubs import HubCorrection, corrected_ranks

Protocol = Literal["any-match", "own-image"]


def score_retrieval(
    model: Embedder, dataset: Dataset, images: Embeddings, protocol: Protocol, hubs: HubCorrection | None = None
) -> Scores:
    """`any-match` ranks distinct texts, and any true pair is a hit.

    `own-image` is the papers' protocol: every row is a text of its own, true of its own image alone.
    """
    place = dataset.places
    rows = [(sample.caption, place[sample.image.key]) for sample in dataset.samples if sample.caption]
    if protocol == "own-image":
        texts = [caption for caption, _ in rows]
        links = np.array([(number, image) for number, (_, image) in enumerate(rows)])
    else:
        texts = list(dict.fromkeys(caption for caption, _ in rows))
        text_place = {text: number for number, text in enumerate(texts)}
        links = np.array([(text_place[caption], image) for caption, image in dict.fromkeys(rows)])
    embeddings = model.embed_texts(texts)
    # For the bootstrap, a text that several images share goes with the first of them.
    text_owners = links[np.unique(links[:, 0], return_index=True)[1], 1]
    captioned, queries = np.unique(links[:, 1], return_inverse=True)
    penalties = 0.0 if hubs is None else hubs.penalties(images)
    text_ranks = corrected_ranks(embeddings, images, links, penalties)
    image_ranks = best_ranks(images[captioned], embeddings, np.stack([queries, links[:, 0]], axis=1))

    values = {}
    tallies = {}
    for direction, ranks, owners in (
        ("text_to_image", text_ranks, text_owners),
        ("image_to_text", image_ranks, captioned),
    ):
        for depth in (1, 5, 10):
            tallies[f"{direction}_r{depth}"] = tally_hits(ranks <= depth, owners, len(images))
            values[f"{direction}_r{depth}"] = tallies[f"{direction}_r{depth}"].score()
        values |= {f"{direction}_mean_rank": float(ranks.mean()), f"{direction}_median_rank": float(np.median(ranks))}
    mean = mean_of(tallies.values())
    row_ranks = text_ranks if protocol == "own-image" else text_ranks[[text_place[caption] for caption, _ in rows]]
    has_caption = np.array([bool(caption) for caption in dataset.captions])
    row_hits = {f"text_to_image_r{depth}": np.full(len(has_caption), np.nan) for depth in (1, 5, 10)}
    for depth in (1, 5, 10):
        row_hits[f"text_to_image_r{depth}"][has_caption] = row_ranks <= depth
    return Scores(
        {"mean_recall": mean.score(), **values, "texts": len(texts)},
        {"mean_recall": mean, **tallies},
        Searches(dataset.images, images, texts, embeddings, links, text_ranks, penalties=penalties),
        choices=Choices(images, embeddings, links[:, ::-1]),
        row_hits=row_hits,
    )
