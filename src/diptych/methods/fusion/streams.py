"""Which objective a step has, and which rows. Both follow from the seed and the step."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from diptych.data.sampling.order import Pace, TokenBudget, WeightedRows, apportion
from diptych.errors import InputError
from diptych.methods.fusion import corruptions
from diptych.methods.fusion.config import FusionOptions, Mix
from diptych.methods.fusion.dataset import FusionDataset
from diptych.methods.fusion.objectives import OBJECTIVES
from diptych.methods.fusion.readers.graphs import read_graph
from diptych.metrics.ranks import Indices


@dataclass(frozen=True)
class Stream:
    objective: str
    rows: Indices
    order: TokenBudget | WeightedRows
    ratio: Fraction


def rows_for(name: str, material: FusionDataset, among: Indices) -> Indices:
    objective = OBJECTIVES[name]
    if objective.has(corruptions.without_words):
        return among[np.unique(material.images[among], return_index=True)[1]]
    return among[np.array([objective.takes(material.samples[row].details) for row in among], bool)]


def token_counts(name: str, material: FusionDataset, rows: Indices, options: FusionOptions) -> Indices:
    """The most that each row can come to. What may be swapped counts as the longest of its kind."""
    objective, examples = OBJECTIVES[name], [material.examples[row] for row in rows]
    swaps, limit = bool({"match", "rank"} & set(objective.heads)), material.vocabulary.config.rules.max_length
    regions = material.region_counts.max() if swaps else material.region_counts[rows]
    regions = regions * (not objective.has(corruptions.without_regions))
    if objective.has(corruptions.without_words):
        return np.asarray(regions)
    paths = [one.sample.details.graph for one in examples]
    sizes = {path: len(read_graph(path).nodes) if path else 0 for path in set(paths)}
    beside = np.array([sizes[path] for path in paths])
    if name == "choice":
        lengths = [
            [sum(len(ids) + 1 for ids, _ in one.segments(*pick)) + 1 for pick in one.alternatives()] for one in examples
        ]
        return np.array([sum(min(limit, one) for one in own) for own in lengths]) + (regions + beside) * list(
            map(len, lengths)
        )
    if objective.needs == "translation":
        words = np.array([(len(one.text) + 2, len(one.translation) + 2) for one in examples])
    else:
        words = np.array([(sum(len(ids) + 1 for ids, _ in one.true_segments()) + 1, 0) for one in examples])
    if name in ("match", "tlm-itm", "itkm"):
        known = max(len(one.knowledge) + 1 for one in examples) * (name == "itkm")
        words, beside = np.broadcast_to(words.max(0) + np.array([0, known]), words.shape), beside.max()
    return np.asarray((words.sum(1).clip(max=limit) + regions + beside) * sequences_in(name, options))


def sequences_in(name: str, options: FusionOptions) -> int:
    hard = (options.hard_count or 0) * (2 if options.hard_from == "both" else 1)
    return 1 + 2 * options.negatives + hard if name == "match" else 1


class Mixture(Pace):
    """Each objective on each source is a stream. They take turns, in proportion to their ratios."""

    def __init__(self, material: FusionDataset, sizes: Sequence[int], options: FusionOptions) -> None:
        self.streams: list[Stream] = []
        sources = np.split(np.arange(len(material)), np.cumsum(sizes)[:-1])
        for mix in options.mixes or [Mix(options.task or "", 1, None)]:
            own = [rows_for(mix.name, material, rows) for rows in sources]
            own = [rows if mix.source in (None, number) else rows[:0] for number, rows in enumerate(own, start=1)]
            parts = [(rows, Fraction(weight)) for rows, weight in zip(own, options.weight, strict=False) if len(rows)]
            for rows, weight in parts or [(np.concatenate(own), Fraction(1))]:
                share = weight / (sum(weight for _, weight in parts) or 1)
                self.streams.append(_stream(mix.name, material, rows, mix.ratio * share, options, len(self.streams)))
        ratios = [one.ratio for one in self.streams]
        mean = sum(float(one.ratio) * one.order.mean_batch_size for one in self.streams) / float(sum(ratios))
        self.rows, self._ratios = len(material), ratios
        self.steps_per_epoch = max(1, round(self.rows / mean))

    def at(self, step: int) -> tuple[str, Indices]:
        before, after = (apportion(done, self._ratios) for done in (step, step + 1))
        place = int(np.argmax(np.subtract(after, before)))
        stream = self.streams[place]
        return stream.objective, stream.rows[stream.order.rows_at(before[place])]


def _stream(
    name: str, material: FusionDataset, rows: Indices, ratio: Fraction, options: FusionOptions, number: int
) -> Stream:
    seed, sizes, size = options.seed + (number << 32), [len(rows)], (options.batch_size or 0) * options.accumulate
    if options.batch_tokens is not None:
        lengths, budget = token_counts(name, material, rows, options), options.batch_tokens * options.accumulate
        if budget < lengths.max():
            raise InputError(f"--batch-tokens must be at least {lengths.max():,}, which the longest row has.")
        if budget >= 3 * lengths.max() and not options.balance:
            return Stream(name, rows, TokenBudget(lengths, budget, seed), ratio)
        size = budget // int(lengths.max())
    if options.balance:
        labels = np.unique([material.samples[row].label for row in rows], return_inverse=True)[1]
        rows, sizes = rows[np.argsort(labels, kind="stable")], np.bincount(labels).tolist()
    order = WeightedRows(sizes, [1] * len(sizes), size, seed)
    order.steps_per_epoch = -(-len(rows) // size)  # A batch of one is fine here.
    return Stream(name, rows, order, ratio)
