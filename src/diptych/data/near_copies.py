"""Groups of near copies among sketches, in time close to linear.

A forest of random projections proposes pairs by their outlines, and their details decide. Pictures that merely look
alike, such as one form filled in many times, show as a crowd: a large group, or one of many colours. In a crowd only
close copies count.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from diptych.data.sketches import (
    CROPS,
    Floats,
    Outlines,
    Sketches,
    distances,
    have_like_colours,
    mirrored,
    outlines,
    stacked,
)

Places = NDArray[np.int64]

_CROPPED, _RETOUCHED, _RESAVED = 0.11, 0.025, 0.004  # the most that such a copy is from its original
_LEAST_LIKENESS = 0.75  # of outlines
_SMALLEST_CROWD, _LARGEST_GROUP, _CROWD_FRACTION = 32, 200, 0.04
_MOST_COLOURS = 2  # One shape in more is a template, and no photo.
_LEAF, _TREES, _ROUNDS = 600, 6, 6
_PAIRS_AT_ONCE = 2048


def group_copies(sketches: Sketches) -> Places:
    """[n]: a number that near copies share. The order of the sketches changes no group."""
    if not len(sketches):
        return np.zeros(0, np.int64)
    distinct, places = np.unique(sketches.view(f"V{sketches.shape[1]}")[:, 0], return_inverse=True)
    distinct = distinct.view(np.uint8).reshape(-1, sketches.shape[1])
    return _divided_by_colour(distinct, _group_by_details(distinct)[0])[places]


def components(count: int, links: Places) -> Places:
    """[count]: the lowest place that each is linked to, directly or not. `links` is [L,2]."""
    roots = np.arange(count)
    while len(links := links[roots[links[:, 0]] != roots[links[:, 1]]]):
        np.minimum.at(roots, roots[links].max(1), roots[links].min(1))
        while (roots != (above := roots[roots])).any():
            roots = above
    return roots


class Originals:
    """Tells of one picture at a time whether it is a near copy of any of these."""

    def __init__(self, sketches: Sketches, others: Sketches) -> None:
        """The `others` only show which of the pictures are in a crowd."""
        self._sketches = sketches
        self._is_crowded = _group_by_details(np.concatenate([sketches, others]))[1][: len(sketches)]
        self._whole = outlines(sketches)
        self._cropped = Outlines(*map(np.concatenate, zip(*(outlines(sketches, crop) for crop in CROPS), strict=True)))

    def has_copy(self, sketch: bytes) -> bool:
        if not (sketch and len(self._sketches)):
            return False
        own = stacked([sketch])
        zoomed = self._cropped.likeness(outlines(own)).reshape(len(CROPS), -1)
        likeness = np.maximum(zoomed.max(0), self._whole.likeness(outlines(own, CROPS[1]))[:, 0])
        near = np.flatnonzero(likeness >= _LEAST_LIKENESS)
        near = near[np.argsort(-likeness[near], kind="stable")[: len(CROPS)]]
        if not len(near := near[have_like_colours(self._sketches[near], own)]):
            return False
        aligned, plain = _either_way_round(self._sketches[near], own.repeat(len(near), 0))
        return bool(np.where(self._is_crowded[near], plain <= _RESAVED, aligned <= _CROPPED).any())


def _group_by_details(sketches: Sketches) -> tuple[Places, NDArray[np.bool_]]:
    """Each picture's group, whatever its colours, and whether it is one of a crowd."""
    count, whole = len(sketches), outlines(sketches)
    most = min(max(_SMALLEST_CROWD, int(_CROWD_FRACTION * count)), _LARGEST_GROUP)
    groups, seeking = np.arange(count), np.arange(count)
    links, apart = np.zeros((0, 2), np.int64), np.zeros(0, np.float32)
    # A picture's nearest neighbours may all be in its group already, so groups that grew look again.
    for _ in range(_ROUNDS):
        if not len(pairs := _candidates(sketches, whole, seeking, groups)):
            break
        parts = (pairs[start : start + _PAIRS_AT_ONCE] for start in range(0, len(pairs), _PAIRS_AT_ONCE))
        aligned, plain = np.concatenate([_either_way_round(*sketches[part.T]) for part in parts], axis=1)
        found = aligned <= _CROPPED
        links, apart = np.concatenate([links, pairs[found]]), np.concatenate([apart, plain[found]])
        groups = components(count, links)
        seeking = np.flatnonzero(np.isin(groups, groups[pairs[found]]) & (_sizes(groups) <= most))
    is_crowded = _sizes(groups) > most
    few = np.flatnonzero(~is_crowded)
    one_of_each_colour = few[np.unique(_divided_by_colour(sketches[few], groups[few]))]
    is_crowded |= np.bincount(groups[one_of_each_colour], minlength=count)[groups] > _MOST_COLOURS
    is_kept = ~is_crowded[links[:, 0]] | (apart <= _RETOUCHED)
    is_still_crowded = _sizes(components(count, links[is_kept])) > most
    is_kept &= ~is_still_crowded[links[:, 0]] | (apart <= _RESAVED)
    return components(count, links[is_kept]), is_crowded


def _sizes(groups: Places) -> Places:
    return np.bincount(groups)[groups]


def _either_way_round(first: Sketches, second: Sketches) -> Floats:
    """[2,n] as `distances`, with `second` mirrored where that fits better."""
    return np.minimum(distances(first, second), distances(first, mirrored(second)))


def _candidates(sketches: Sketches, whole: Outlines, seeking: Places, groups: Places) -> Places:
    """[P,2]: for each crop of the `seeking` pictures, the likest picture in another group."""
    pairs = [np.zeros((0, 2), np.int64)]
    for number, crop in enumerate(CROPS if len(seeking) else ()):
        queries = outlines(sketches[seeking], crop)
        best, found = np.full(len(seeking), _LEAST_LIKENESS, np.float32), np.full(len(seeking), -1)
        for tree in range(_TREES if len(sketches) > _TREES * _LEAF else 1):
            for asking, leaf in _leaves(queries.even, whole.even, np.random.default_rng([number, tree])):
                likeness = queries.at(asking).likeness(whole.at(leaf))
                likeness[groups[seeking[asking], None] == groups[leaf]] = -1
                likest = likeness.argmax(1)
                scores = likeness[np.arange(len(asking)), likest]
                better = scores > best[asking]
                best[asking[better]], found[asking[better]] = scores[better], leaf[likest[better]]
        pairs.append(np.stack([seeking, found], axis=1)[found >= 0])
    return np.unique(np.sort(np.concatenate(pairs), axis=1), axis=0)


def _leaves(queries: Floats, points: Floats, random: np.random.Generator) -> Iterator[tuple[Places, Places]]:
    """The queries and the points of each leaf of one tree. A small collection is one leaf, and so searched in full."""
    largest = _LEAF if len(points) > _TREES * _LEAF else len(points)
    nodes = [(np.arange(len(queries)), np.arange(len(points)))]
    while nodes:
        asking, inside = nodes.pop()
        if len(inside) <= largest:
            yield from ((asking[start : start + _LEAF], inside) for start in range(0, len(asking), _LEAF))
        elif len(asking):
            direction = np.subtract(*points[random.choice(inside, 2, replace=False)])
            heights, half = points[inside] @ direction, len(inside) // 2
            order = np.argpartition(heights, half)
            is_low = queries[asking] @ direction < heights[order[half]]
            nodes += [(asking[is_low], inside[order[:half]]), (asking[~is_low], inside[order[half:]])]


def _divided_by_colour(sketches: Sketches, groups: Places) -> Places:
    """One product in two colours is two pictures."""
    divided, waiting = groups.copy(), np.arange(len(groups))
    while len(waiting):
        _, firsts, places = np.unique(groups[waiting], return_index=True, return_inverse=True)
        divided[waiting] = waiting[firsts[places]]
        waiting = waiting[~have_like_colours(sketches[waiting], sketches[divided[waiting]])]
    return divided
