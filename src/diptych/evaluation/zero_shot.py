"""Accuracy of picking an image's class by its name."""

from collections.abc import Sequence

import numpy as np

from diptych.data.dataset import Dataset
from diptych.evaluation.scores import Choices, Embedder, Scores, Searches, tally_hits
from diptych.metrics.ranks import Embeddings, best_ranks
from diptych.models.labelling import embed_classes


def score_zero_shot(
    model: Embedder, dataset: Dataset, images: Embeddings, templates: Sequence[str], classes: Embeddings | None = None
) -> Scores:
    """Each image counts once. If it has several labels, any of them is a hit."""
    place = dataset.places
    class_place = {name: number for number, name in enumerate(dataset.classes)}
    links = np.array([(place[row.image.key], class_place[row.label]) for row in dataset.samples if row.label])
    if classes is None:
        classes = embed_classes(model.embed_texts, dataset.classes, templates)
    labelled, queries = np.unique(links[:, 0], return_inverse=True)
    ranks = best_ranks(images[labelled], classes, np.stack([queries, links[:, 1]], axis=1))
    tallies = {f"top{depth}": tally_hits(ranks <= depth, labelled, len(images)) for depth in (1, 5)}

    present, class_queries = np.unique(links[:, 1], return_inverse=True)
    class_links = np.stack([class_queries, links[:, 0]], axis=1)
    names = [dataset.classes[number] for number in present]
    embeddings = classes[present]
    searches = Searches(
        dataset.images, images, names, embeddings, class_links, best_ranks(embeddings, images, class_links)
    )
    values = {name: tally.score() for name, tally in tallies.items()} | {"classes": len(classes)}
    return Scores(values, tallies, searches, choices=Choices(images, classes, links))
