"""Groups of near duplicates. Embeddings and sketches propose pairs, and their pixels decide."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from diptych import console
from diptych.auditing.alignment import FINE_SIDE, SIDE, agree_closely, align
from diptych.auditing.neighbours import Neighbours
from diptych.auditing.quality import Quality
from diptych.data.media.images import ImageRef, open_image
from diptych.data.media.sketches import stacked
from diptych.data.splits.near_copies import components, group_copies
from diptych.data.workers import map_ahead
from diptych.metrics.ranks import Indices

_PROPOSED = 10  # neighbours of each image
_PAIRS_AT_ONCE = 32
_THUMBNAILS_KEPT = 20_000
_WHOLE_VIEW = 0.92  # of the area
_FINEST = 144  # samples a side
_SAMPLES_FOR_A_PIXEL = 0.6  # of the smaller image, whose finest detail is mostly its compression's


class Duplicates(NamedTuple):
    groups: list[list[int]]  # Every image is in one. The best copy is first: a sound one, unaltered, large and sharp.
    originals: list[int]  # for each image, a better one that it lines up with directly, or else itself


def find_duplicates(
    images: Sequence[ImageRef],
    neighbours: Neighbours,
    qualities: Sequence[Quality],
    problems: Sequence[str],
    workers: int,
) -> Duplicates:
    places = np.arange(len(images))
    is_found = neighbours.cosines[:, :_PROPOSED].isfinite().numpy()
    proposed = np.stack(np.broadcast_arrays(places[:, None], neighbours.places[:, :_PROPOSED].numpy()), axis=2)[
        is_found
    ]
    links, cropped = _verified(images, qualities, np.unique(np.sort(proposed, axis=1), axis=0), workers)
    # What a split treats as one unit is listed too.
    sketched = group_copies(stacked([image.sketch for image in images])).groups
    _, firsts, numbers = np.unique(sketched, return_index=True, return_inverse=True)
    roots = components(len(images), np.concatenate([links, np.stack([places, firsts[numbers]], axis=1)]))

    def badness(place: int) -> tuple[float, ...]:
        quality = qualities[place]
        is_altered = quality.has_black_corners or place in cropped
        return bool(problems[place]), is_altered, -quality.width * quality.height, -quality.sharpness

    members = defaultdict(list)
    for place, root in enumerate(roots.tolist()):
        members[root].append(place)
    groups = [sorted(group, key=badness) for group in members.values()]
    with_best = np.array([(best, other) for best, *others in groups for other in others], np.int64).reshape(-1, 2)
    partners = defaultdict(set)
    for first, second in np.concatenate([links, _verified(images, qualities, with_best, workers)[0]]).tolist():
        partners[first].add(second)
        partners[second].add(first)
    originals = places.tolist()
    for group in groups:
        kept: set[int] = set()
        for place in group:
            originals[place] = min(partners[place] & kept, key=badness, default=place)
            kept.add(originals[place])
    return Duplicates(groups, originals)


def _verified(
    images: Sequence[ImageRef], qualities: Sequence[Quality], pairs: Indices, workers: int
) -> tuple[Indices, set[int]]:
    """The pairs that are copies, and the images that show a part of another."""

    @lru_cache(_THUMBNAILS_KEPT)
    def thumbnail(place: int) -> np.ndarray:
        return np.asarray(open_image(images[place], 2 * SIDE).resize((SIDE, SIDE)))

    @lru_cache(_PAIRS_AT_ONCE)
    def closer(place: int) -> torch.Tensor:
        return (
            torch.from_numpy(np.array(open_image(images[place], FINE_SIDE).convert("L").resize((FINE_SIDE,) * 2))) / 255
        )

    def load(batch: Indices) -> tuple[Indices, torch.Tensor]:
        both_ways = np.concatenate([batch, batch[:, ::-1]])
        pixels = np.array([list(map(thumbnail, pair)) for pair in both_ways.tolist()])
        return both_ways, torch.from_numpy(pixels).permute(1, 0, 4, 2, 3) / 255

    links = []
    cropped = set()
    batches = [pairs[start : start + _PAIRS_AT_ONCE] for start in range(0, len(pairs), _PAIRS_AT_ONCE)]
    with console.progress("Comparing neighbours", len(pairs), "pairs") as meter:
        for ordered, thumbnails in map_ahead(load, batches, workers, ahead=2):
            alignment = align(*thumbnails)
            for row in alignment.is_copy.nonzero()[:, 0].tolist():
                outer, inner = ordered[row].tolist()
                area = float(alignment.area[row])
                pixels = min(qualities[outer].side * area**0.5, qualities[inner].side)
                size = max(8, min(_FINEST, int(_SAMPLES_FOR_A_PIXEL * pixels)))
                if agree_closely(closer(outer), closer(inner), alignment.maps[row], size):
                    links.append((outer, inner))
                    if area < _WHOLE_VIEW and not qualities[outer].has_black_corners:
                        cropped.add(inner)
            meter.advance(len(ordered) // 2)
    return np.array(links, np.int64).reshape(-1, 2), cropped
