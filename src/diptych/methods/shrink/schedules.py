"""The merging schedules that are tried, from the lightest on."""

from diptych.models.config import TransformerConfig

_MERGED = 0.25  # of the tokens, before each of a schedule's blocks
# Those blocks, in twelfths of the depth. An image's early tokens are still too alike to tell which belong together.
# A text's padding is not one lump: only tokens that have become alike can be merged.
_LADDERS: dict[str, list[tuple[int, ...]]] = {
    "image": [
        (8,),
        (6,),
        (6, 9),
        (6, 8, 10),
        (5, 7, 9),
        (5, 6, 8, 10),
        (4, 6, 7, 8, 10),
        (4, 5, 6, 7, 8, 10),
        (3, 4, 5, 6, 7, 9),
    ],
    "text": [(6,), (4,), (2,)],
}


def schedules_for(tower: str, shape: TransformerConfig, tokens: int) -> list[list[float]]:
    """Each gives a fraction for every block, and computes fewer tokens than the tower and the schedules before it."""
    depth = len(shape.layers)
    schedules = []
    least = tokens_computed(shape, tokens)
    for twelfths in _LADDERS[tower]:
        blocks = {max(1, depth * twelfth // 12) for twelfth in twelfths}
        schedule = [_MERGED if block in blocks else 0.0 for block in range(depth)]
        if (computed := tokens_computed(shape.with_merging(schedule), tokens)) < least:
            schedules.append(schedule)
            least = computed
    return schedules


def tokens_computed(shape: TransformerConfig, tokens: int) -> float:
    """As a fraction of those without merging."""
    return sum(shape.tokens_by_layer(tokens)) / (tokens * len(shape.layers))
