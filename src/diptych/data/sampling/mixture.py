"""The training data as batches: several sources, held or streamed, mixed by weight."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from diptych.data.checking import Decode, check_streamed
from diptych.data.dataset import Dataset, Sample, Skipped, Stream
from diptych.data.sampling.order import BundledShuffle, Pace, Shuffle, apportion
from diptych.data.shards.lanes import Lanes, Place
from diptych.data.workers import map_ahead
from diptych.distributed import World

_READ_AT_ONCE = 1024


@dataclass(frozen=True)
class Drawn:
    """One rank's part of a batch."""

    samples: list[Sample]
    places: list[int]  # of the samples in the whole batch
    skipped: list[Skipped]  # each is reported at its first visit only


@dataclass(frozen=True)
class _Held:
    samples: list[Sample]
    order: Shuffle


@dataclass(frozen=True)
class _Streamed:
    stream: Stream
    order: Lanes


class Mixture(Pace):
    """An epoch has as many rows as all sources together. Without weights, it visits each row once.

    With weights, each source has its fraction of every batch, and goes through its own rows at its own pace.
    """

    def __init__(
        self, sources: Sequence[Dataset], weights: Sequence[float], batch_size: int, seed: int, per_image: int = 1
    ) -> None:
        """Up to `per_image` of an image's rows come together, if they are held in memory."""
        super().__init__(sum(map(count_rows, sources)), batch_size)
        self._parts: list[_Held | _Streamed] = []
        self._weights = [Fraction(weight) for weight in weights or map(count_rows, sources)]
        self._sizes: list[list[Fraction]] = []  # of each source's parts
        for number, source in enumerate(sources):
            source_seed = [seed] if number == 0 else [seed, 2**32 - number]
            parts: list[_Held | _Streamed] = []
            if source.samples:
                parts.append(_Held(source.samples, _shuffle_of(source.samples, per_image, source_seed)))
            if (stream := source.stream) is not None:
                lanes = Lanes(
                    stream.stretches, stream.options, batch_size, _typical_bytes(source), [*source_seed, 2**31]
                )
                parts.append(_Streamed(stream, lanes))
            self._parts += parts
            self._sizes.append([Fraction(part.order.rows) for part in parts])

    @property
    def held(self) -> list[Sample]:
        return [sample for part in self._parts if isinstance(part, _Held) for sample in part.samples]

    def visits(self, start: int, stop: int) -> NDArray[np.int64]:
        """How often each row of `held` is drawn between two steps."""
        visits = [part.order.visits(*span) for part, span in self._spans(start, stop) if isinstance(part, _Held)]
        return np.concatenate(visits)

    def streamed(self, start: int, stop: int) -> tuple[int, int]:
        """How many streamed rows are drawn between two steps, and how many of them more than once."""
        drawn = [
            (last - first, part.order.rows)
            for part, (first, last) in self._spans(start, stop)
            if isinstance(part, _Streamed)
        ]
        return sum(count for count, _ in drawn), sum(min(rows, max(0, count - rows)) for count, rows in drawn)

    def draw(
        self, step: int, world: World, workers: int, decode: Decode | None = None, most_rows: int | None = None
    ) -> Drawn:
        """This rank's part of the batch that follows `step` finished steps. The whole is the same at any world size."""
        batch: list[Sample | tuple[_Streamed, Place]] = []
        for part, span in self._spans(step, step + 1):
            if isinstance(part, _Held):
                batch += [part.samples[row] for row in part.order.between(*span)]
            else:
                batch += [(part, place) for place in part.order.places(*span)]
        local = list(enumerate(batch))[world.part(len(batch))][:most_rows]
        streamed = {place: item for place, item in local if not isinstance(item, Sample)}
        rows = ((part.order.read(place), part.stream) for part, place in streamed.values())
        checked = dict(zip(streamed, map_ahead(lambda pair: check_streamed(*pair, decode), rows, workers), strict=True))
        drawn = Drawn([], [], [])
        for place, item in local:
            result = item if isinstance(item, Sample) else checked[place]
            if isinstance(result, Sample):
                drawn.samples.append(result)
                drawn.places.append(place)
            elif result is not None and streamed[place][1][0] == 0:
                drawn.skipped.append(result)
        return drawn

    def streamed_samples(self, steps: int, workers: int) -> Iterator[Sample]:
        """Those that so many steps draw, each once, and without their content."""
        for part, (_, drawn) in self._spans(0, steps):
            if not isinstance(part, _Streamed):
                continue
            stop = min(drawn, part.order.rows)
            stretches = (part.order.places(at, min(at + _READ_AT_ONCE, stop)) for at in range(0, stop, _READ_AT_ONCE))
            rows = map(part.order.read, chain.from_iterable(stretches))
            for result in map_ahead(partial(check_streamed, stream=part.stream), rows, workers):
                if isinstance(result, Sample):
                    yield replace(result, image=replace(result.image, location=b""))

    def _spans(self, start: int, stop: int) -> list[tuple[_Held | _Streamed, tuple[int, int]]]:
        """Each part with the stretch of its own endless sequence that these steps take."""
        return list(zip(self._parts, zip(self._positions(start), self._positions(stop), strict=True), strict=True))

    def _positions(self, step: int) -> list[int]:
        totals = apportion(self.samples_in(step), self._weights)  # by source
        return [count for total, sizes in zip(totals, self._sizes, strict=True) for count in apportion(total, sizes)]


def count_rows(source: Dataset) -> int:
    return len(source.samples) + len(source.stream or ())


def _shuffle_of(samples: Sequence[Sample], per_image: int, seed: list[int]) -> Shuffle:
    if per_image == 1:
        return Shuffle(len(samples), seed)
    return BundledShuffle(np.unique([row.image.key for row in samples], return_inverse=True)[1], per_image, seed)


def _typical_bytes(source: Dataset) -> int:
    sizes = [len(row.image.location) for row in source.samples if not isinstance(row.image.location, Path)]
    return sum(sizes) // max(len(sizes), 1)
