"""Groups of near copies among sketches, in time close to linear.

A forest of random projections proposes pairs by their outlines, and their details decide. Images that merely look
alike, such as one form filled in many times, link up too. Such a crowd is told from one image's copies by its shape,
and only close copies count in it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from diptych.data.media.sketches import (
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

# The largest distance of each kind of copy from its original.
_CROPPED = 0.11
_RETOUCHED = 0.025
_RESAVED = 0.004
_LEAST_LIKENESS = 0.75  # of outlines
_LEAST_AMONG_MANY = 0.85  # Among many images, chance alone passes the lower bound.
_MANY = 10_000
_SMALLEST_CROWD = 32
_GIANT_FRACTION = 0.25
_FEWEST_NEAR_THE_CENTRE = 0.75  # of a large group, if it is one image's copies
_LARGEST_SEEKING = 200
_MOST_COLOURS = 2  # One shape in more is a template, and no photo.
_LEAF = 600
_TREES = 5
_ROUNDS = 6
_PAIRS_AT_ONCE = 256  # so that their cells stay in the cache


class Copies(NamedTuple):
    groups: Places  # [n] a number that near copies share
    is_doubtful: NDArray[np.bool_]  # [n] in a large crowd, whose images might be copies after all


def group_copies(sketches: Sketches) -> Copies:
    """The order of the sketches changes no group."""
    if not len(sketches):
        return Copies(np.zeros(0, np.int64), np.zeros(0, bool))
    distinct, places = np.unique(sketches.view(f"V{sketches.shape[1]}")[:, 0], return_inverse=True)
    distinct = distinct.view(np.uint8).reshape(-1, sketches.shape[1])
    groups, _, is_doubtful = _group_by_details(distinct)
    return Copies(_divided_by_colour(distinct, groups)[places], is_doubtful[places])


def components(count: int, links: Places) -> Places:
    """[count]: the lowest place that each is linked to, directly or not. `links` is [L,2]."""
    roots = np.arange(count)
    while len(links := links[roots[links[:, 0]] != roots[links[:, 1]]]):
        np.minimum.at(roots, roots[links].max(1), roots[links].min(1))
        while (roots != (above := roots[roots])).any():
            roots = above
    return roots


class Originals:
    """Tells of one image at a time whether it is a near copy of any of these."""

    def __init__(self, sketches: Sketches, others: Sketches) -> None:
        """The `others` only show which of the images are in a crowd."""
        self._sketches = sketches
        self._is_crowded = _group_by_details(np.concatenate([sketches, others]))[1][: len(sketches)]
        self._whole = outlines(sketches)
        self._cropped = Outlines(*map(np.concatenate, zip(*(outlines(sketches, crop) for crop in CROPS), strict=True)))

    def has_copy(self, sketch: bytes) -> bool:
        if not (sketch and len(self._sketches)):
            return False
        query = stacked([sketch])
        zoomed = self._cropped.likeness(outlines(query)).reshape(len(CROPS), -1)
        likeness = np.maximum(zoomed.max(0), self._whole.likeness(outlines(query, CROPS[1]))[:, 0])
        near = np.flatnonzero(likeness >= _LEAST_LIKENESS)
        near = near[np.argsort(-likeness[near], kind="stable")[: len(CROPS)]]
        near = near[have_like_colours(self._sketches[near], query)]
        if not len(near):
            return False
        aligned, plain = _either_way_round(self._sketches[near], query.repeat(len(near), 0))
        return bool(np.where(self._is_crowded[near], plain <= _RESAVED, aligned <= _CROPPED).any())


def _group_by_details(sketches: Sketches) -> tuple[Places, NDArray[np.bool_], NDArray[np.bool_]]:
    """Each image's group whatever its colours, whether it is in a crowd, and whether that crowd is a large one."""
    count = len(sketches)
    links, apart = _links(sketches)
    groups = components(count, links)
    is_large = _is_in_large_crowd(sketches, links)
    # The colours of a giant group would take long to count, and a few hundred of it show enough.
    sampled = np.flatnonzero(np.random.default_rng(0).random(count) * _sizes(groups) < _LARGEST_SEEKING)
    one_of_each_colour = sampled[np.unique(_divided_by_colour(sketches[sampled], groups[sampled]))]
    is_template = np.bincount(groups[one_of_each_colour], minlength=count)[groups] > _MOST_COLOURS
    is_kept = ~(is_large | is_template)[links[:, 0]] | (apart <= _RETOUCHED)
    is_kept &= ~_is_in_large_crowd(sketches, links[is_kept])[links[:, 0]] | (apart <= _RESAVED)
    return components(count, links[is_kept]), is_large | is_template, is_large & ~is_template


def _links(sketches: Sketches) -> tuple[Places, Floats]:
    """[L,2] pairs that could be copies, and [L] how far apart they are without any crop."""
    count = len(sketches)
    whole = outlines(sketches)
    groups = np.arange(count)
    seeking = np.arange(count)
    links = np.zeros((0, 2), np.int64)
    apart = np.zeros(0, np.float32)
    # An image's nearest neighbours may all be in its group already, so groups that grew look again.
    for _ in range(_ROUNDS):
        pairs = _candidates(sketches, whole, seeking, groups)
        if not len(pairs):
            break
        aligned, plain = _distances_of(sketches, pairs)
        is_linked = aligned <= _CROPPED
        links = np.concatenate([links, pairs[is_linked]])
        apart = np.concatenate([apart, plain[is_linked]])
        groups = components(count, links)
        seeking = np.flatnonzero(np.isin(groups, groups[pairs[is_linked]]) & (_sizes(groups) <= _LARGEST_SEEKING))
    return links, apart


def _is_in_large_crowd(sketches: Sketches, links: Places) -> NDArray[np.bool_]:
    """An image's copies all lie near one of them, and are a small part of the data. Look-alikes chain, or fill it."""
    count = len(sketches)
    groups = components(count, links)
    sizes = _sizes(groups)
    large = np.flatnonzero(sizes > _SMALLEST_CROWD)
    if not len(large):
        return np.zeros(count, bool)
    centres = np.zeros(count, np.int64)
    by_links = np.argsort(np.bincount(links.ravel(), minlength=count), kind="stable")
    centres[groups[by_links]] = by_links  # The best linked comes last, and stays.
    is_near = _distances_of(sketches, np.stack([large, centres[groups[large]]], axis=1))[0] <= _CROPPED
    is_chain = np.bincount(groups[large], is_near, count)[groups] < _FEWEST_NEAR_THE_CENTRE * sizes
    return (sizes > _SMALLEST_CROWD) & (is_chain | (sizes > _GIANT_FRACTION * count))


def _distances_of(sketches: Sketches, pairs: Places) -> Floats:
    parts = (pairs[start : start + _PAIRS_AT_ONCE] for start in range(0, len(pairs), _PAIRS_AT_ONCE))
    return np.concatenate([_either_way_round(*sketches[part.T]) for part in parts], axis=1)


def _sizes(groups: Places) -> Places:
    return np.bincount(groups)[groups]


def _either_way_round(first: Sketches, second: Sketches) -> Floats:
    """[2,n] as `distances`, with `second` mirrored where its outline fits better so."""
    is_mirrored = (outlines(first).odd * outlines(second).odd).sum(1, keepdims=True) < 0
    return distances(first, np.where(is_mirrored, mirrored(second), second))


def _candidates(sketches: Sketches, whole: Outlines, seeking: Places, groups: Places) -> Places:
    """[P,2]: for each crop of the `seeking` images, the likest image in another group."""
    pairs = [np.zeros((0, 2), np.int64)]
    least = _LEAST_AMONG_MANY if len(sketches) > _MANY else _LEAST_LIKENESS
    for number, crop in enumerate(CROPS if len(seeking) else ()):
        queries = outlines(sketches[seeking], crop)
        best = np.full(len(seeking), least, np.float32)
        partners = np.full(len(seeking), -1)
        for tree in range(_TREES if len(sketches) > _TREES * _LEAF else 1):
            for asking, leaf in _leaves(queries.even, whole.even, np.random.default_rng([number, tree])):
                likeness = queries.at(asking).likeness(whole.at(leaf))
                likeness[groups[seeking[asking], None] == groups[leaf]] = -1
                likest = likeness.argmax(1)
                scores = likeness[np.arange(len(asking)), likest]
                better = scores > best[asking]
                best[asking[better]] = scores[better]
                partners[asking[better]] = leaf[likest[better]]
        pairs.append(np.stack([seeking, partners], axis=1)[partners >= 0])
    return np.unique(np.sort(np.concatenate(pairs), axis=1), axis=0)


def _leaves(queries: Floats, points: Floats, random: np.random.Generator) -> Iterator[tuple[Places, Places]]:
    """The queries and the points of each leaf of one tree. A small collection is one leaf, and so searched in full."""
    largest = _LEAF if len(points) > _TREES * _LEAF else len(points)
    depth = max(1, int(np.ceil(np.log2(len(points) / largest))) + 1)
    directions = np.subtract(*points[random.integers(0, len(points), (2, depth))])  # one for each level
    query_heights, point_heights = directions @ queries.T, directions @ points.T
    nodes = [(np.arange(len(queries)), np.arange(len(points)), 0)]
    while nodes:
        asking, inside, level = nodes.pop()
        if len(inside) <= largest:
            yield from ((asking[start : start + _LEAF], inside) for start in range(0, len(asking), _LEAF))
        elif len(asking):
            heights = point_heights[level, inside]
            half = len(inside) // 2
            order = np.argpartition(heights, half)
            is_low = query_heights[level, asking] < heights[order[half]]
            nodes.append((asking[is_low], inside[order[:half]], level + 1))
            nodes.append((asking[~is_low], inside[order[half:]], level + 1))


def _divided_by_colour(sketches: Sketches, groups: Places) -> Places:
    """One product in two colours is two images."""
    divided = groups.copy()
    waiting = np.arange(len(groups))
    while len(waiting):
        _, firsts, places = np.unique(groups[waiting], return_index=True, return_inverse=True)
        divided[waiting] = waiting[firsts[places]]
        waiting = waiting[~have_like_colours(sketches[waiting], sketches[divided[waiting]])]
    return divided
