"""The table of `classify --out`. Training can read it, once its labels have been checked."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from diptych.data.media.images import ImageRef
from diptych.data.writers.tables import path_from, stream_table


def write_predictions(
    path: Path, images: Sequence[ImageRef], predictions: Iterable[Mapping[str, Any]], is_multi_label: bool, top: int
) -> dict[str, Any]:
    """Each row has the labels that were given, and the `top` likeliest classes whether given or not."""
    ranks = [("best", "score"), *((f"best_{rank}", f"score_{rank}") for rank in range(2, top + 1))]
    columns: dict[str, type] = {"image": str} | ({"labels": list} if is_multi_label else {"label": str})
    for name, score in ranks:
        columns |= {name: str, score: float}
    counts: Counter[str | None] = Counter()

    def rows() -> Iterator[dict[str, object]]:
        for image, prediction in zip(images, predictions, strict=True):
            counts.update(prediction["labels"] or [None])
            given = "labels" if is_multi_label else "label"
            row = {"image": path_from(path.parent, image), given: prediction[given]}
            for (name, score), (label, value) in zip(ranks, islice(prediction["scores"].items(), top), strict=True):
                row |= {name: label, score: round(value, 6)}
            yield row

    stream_table(path, columns, rows())
    unlabelled = counts.pop(None, 0)
    return {"written": str(path), "images": len(images), "counts": dict(counts.most_common()), "unlabelled": unlabelled}
