"""An order of training rows in which those of one image come together."""

from collections.abc import Sequence

from diptych.data.dataset import Dataset, Sample
from diptych.data.sampling.order import Pace, WeightedRows

Bundle = list[Sample]
_FEWEST_IN_A_FULL_BUNDLE = 32


class BundledRows(Pace):
    """A step takes whole bundles, as many as make `batch_size` rows on average."""

    def __init__(self, sources: Sequence[Dataset], weights: Sequence[float], batch_size: int, seed: int) -> None:
        by_source = [_bundles(source.samples, max(batch_size, _FEWEST_IN_A_FULL_BUNDLE)) for source in sources]
        self._bundles = [bundle for bundles in by_source for bundle in bundles]
        self.rows = sum(map(len, self._bundles))
        sizes = list(map(len, by_source))
        # The user's weights are of rows.
        shares = [
            weight * size / len(source.samples) for weight, size, source in zip(weights, sizes, sources, strict=False)
        ]
        at_once = max(1, round(batch_size * len(self._bundles) / self.rows))
        self._order = WeightedRows(sizes, shares, at_once, seed)
        self._order.steps_per_epoch = self.steps_per_epoch = -(-len(self._bundles) // at_once)

    def bundles_at(self, step: int) -> list[Bundle]:
        return [self._bundles[number] for number in self._order.rows_at(step)]


def _bundles(rows: Sequence[Sample], most: int) -> list[Bundle]:
    """An image with more than `most` rows has several, which are equally large."""
    by_image: dict[str, Bundle] = {}
    for row in rows:
        by_image.setdefault(row.key, []).append(row)
    bundles = []
    for own in by_image.values():
        count = -(-len(own) // most)
        bundles += [own[len(own) * part // count : len(own) * (part + 1) // count] for part in range(count)]
    return bundles
