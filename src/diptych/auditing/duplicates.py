"""Groups of near duplicates. Embeddings propose pairs, and their pixels decide."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from diptych import console
from diptych.auditing.alignment import SIDE, align
from diptych.auditing.neighbours import Neighbours
from diptych.auditing.quality import Quality
from diptych.data.media.images import ImageRef, open_image
from diptych.data.media.sketches import stacked
from diptych.data.splits.near_copies import components, group_copies
from diptych.data.workers import map_ahead

_PROPOSED = 4  # neighbours of each image
_PAIRS_AT_ONCE = 32
_THUMBNAILS_KEPT = 20_000
_WHOLE_VIEW = 0.92  # of the area


def find_duplicates(
    images: Sequence[ImageRef],
    neighbours: Neighbours,
    qualities: Sequence[Quality],
    problems: Sequence[str],
    workers: int,
) -> list[list[int]]:
    """Every image's group, if only of itself, with the best copy first: a sound one, uncropped, large and sharp."""
    places = np.arange(len(images))
    is_found = neighbours.cosines[:, :_PROPOSED].isfinite().numpy()
    proposed = np.stack(np.broadcast_arrays(places[:, None], neighbours.places[:, :_PROPOSED].numpy()), axis=2)[
        is_found
    ]
    pairs = np.unique(np.sort(proposed, axis=1), axis=0)
    links, cropped = _verified(images, pairs, workers)
    _, firsts, sketched = np.unique(
        group_copies(stacked([image.sketch for image in images])).groups, return_index=True, return_inverse=True
    )
    links = np.concatenate([links, np.stack([places, firsts[sketched]], axis=1)])

    def badness(place: int) -> tuple[float, ...]:
        quality = qualities[place]
        return bool(problems[place]), place in cropped, -quality.width * quality.height, -quality.sharpness

    groups = defaultdict(list)
    for place, root in enumerate(components(len(images), links).tolist()):
        groups[root].append(place)
    return [sorted(group, key=badness) for group in groups.values()]


def _verified(images: Sequence[ImageRef], pairs: np.ndarray, workers: int) -> tuple[np.ndarray, set[int]]:
    """The pairs that are copies, and the images that show a part of another."""

    @lru_cache(_THUMBNAILS_KEPT)
    def thumbnail(place: int) -> np.ndarray:
        return np.asarray(open_image(images[place], 2 * SIDE).resize((SIDE, SIDE)))

    def load(batch: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
        both_ways = np.concatenate([batch, batch[:, ::-1]])
        pixels = np.array([list(map(thumbnail, pair)) for pair in both_ways.tolist()])
        return both_ways, torch.from_numpy(pixels).permute(1, 0, 4, 2, 3) / 255

    links = [np.zeros((0, 2), np.int64)]
    cropped: set[int] = set()
    batches = [pairs[start : start + _PAIRS_AT_ONCE] for start in range(0, len(pairs), _PAIRS_AT_ONCE)]
    with console.progress("Comparing neighbours", len(pairs), "pairs") as meter:
        for ordered, (outer, inner) in map_ahead(load, batches, workers, ahead=2):
            is_copy, area = (values.numpy() for values in align(outer, inner))
            links.append(ordered[is_copy])
            cropped.update(ordered[is_copy & (area < _WHOLE_VIEW), 1].tolist())
            meter.advance(len(ordered) // 2)
    return np.concatenate(links), cropped
