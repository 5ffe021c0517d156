"""Which objective a step has, and which rows. Both follow from the seed and the step."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from diptych.data.questions.graphs import read_graph
from diptych.data.sampling.order import Pace, TokenBudget, WeightedRows, apportion
from diptych.errors import InputError
from diptych.methods.fusion import corruptions
from diptych.methods.fusion.config import FusionOptions, Mix
from diptych.methods.fusion.dataset import FusionDataset
from diptych.methods.fusion.objectives import OBJECTIVES
from diptych.methods.fusion.vocabulary import Ids
from diptych.metrics.ranks import Indices


@dataclass(frozen=True)
class Stream:
    objective: str
    rows: Indices
    order: TokenBudget | WeightedRows
    ratio: Fraction


def rows_for(name: str, dataset: FusionDataset, among: Indices) -> Indices:
    objective = OBJECTIVES[name]
    if objective.has(corruptions.without_words):
        return among[np.unique(dataset.images[among], return_index=True)[1]]
    return among[np.array([objective.takes(dataset.samples[row].details) for row in among], bool)]


def token_counts(name: str, dataset: FusionDataset, rows: Indices, options: FusionOptions) -> Indices:
    """The most that each row can come to. What may be swapped counts as the longest of its kind."""
    objective = OBJECTIVES[name]
    examples = [dataset.examples[row] for row in rows]
    swaps = bool({"match", "rank"} & set(objective.heads))
    limit = dataset.vocabulary.config.rules.max_length
    regions = dataset.region_counts.max() if swaps else dataset.region_counts[rows]
    if objective.has(corruptions.without_regions):
        regions = np.zeros_like(regions)
    if objective.has(corruptions.without_words):
        return np.asarray(regions)
    paths = [example.sample.details.graph for example in examples]
    sizes = {path: len(read_graph(path).nodes) if path else 0 for path in set(paths)}
    nodes = np.array([sizes[path] for path in paths])
    if name == "choice":
        lengths = [[_length(example.segments(*pick)) for pick in example.alternatives()] for example in examples]
        words = np.array([sum(min(limit, length) for length in row_lengths) for row_lengths in lengths])
        return np.asarray(words + (regions + nodes) * list(map(len, lengths)))
    if objective.needs == "translation":
        words = np.array([(len(example.text) + 2, len(example.translation) + 2) for example in examples])
    else:
        words = np.array([(_length(example.true_segments()), 0) for example in examples])
    if name in ("match", "tlm-itm", "itkm"):
        knowledge = max(len(example.knowledge) + 1 for example in examples) if name == "itkm" else 0
        words = np.broadcast_to(words.max(0) + np.array([0, knowledge]), words.shape)
        nodes = nodes.max()
    return np.asarray((words.sum(1).clip(max=limit) + regions + nodes) * sequences_in(name, options))


def _length(segments: Sequence[tuple[Ids, int]]) -> int:
    """With the start token and the separators."""
    return sum(len(ids) + 1 for ids, _ in segments) + 1


def sequences_in(name: str, options: FusionOptions) -> int:
    hard = (options.hard_count or 0) * (2 if options.hard_from == "both" else 1)
    return 1 + 2 * options.negatives + hard if name == "match" else 1


class Mixture(Pace):
    """Each objective on each source is a stream. They take turns, in proportion to their ratios."""

    def __init__(self, dataset: FusionDataset, sizes: Sequence[int], options: FusionOptions) -> None:
        self.streams: list[Stream] = []
        sources = np.split(np.arange(len(dataset)), np.cumsum(sizes)[:-1])
        for mix in options.mixes or [Mix(options.task or "", 1, None)]:
            by_source = [rows_for(mix.name, dataset, rows) for rows in sources]
            by_source = [
                rows if mix.source in (None, number) else rows[:0] for number, rows in enumerate(by_source, start=1)
            ]
            parts = [
                (rows, Fraction(weight)) for rows, weight in zip(by_source, options.weight, strict=False) if len(rows)
            ]
            for rows, weight in parts or [(np.concatenate(by_source), Fraction(1))]:
                fraction = weight / (sum(weight for _, weight in parts) or 1)
                self.streams.append(_stream(mix.name, dataset, rows, mix.ratio * fraction, options, len(self.streams)))
        ratios = [stream.ratio for stream in self.streams]
        mean = sum(float(stream.ratio) * stream.order.mean_batch_size for stream in self.streams) / float(sum(ratios))
        self.rows = len(dataset)
        self._ratios = ratios
        self.steps_per_epoch = max(1, round(self.rows / mean))

    def at(self, step: int) -> tuple[str, Indices]:
        before, after = (apportion(done, self._ratios) for done in (step, step + 1))
        place = int(np.argmax(np.subtract(after, before)))
        stream = self.streams[place]
        return stream.objective, stream.rows[stream.order.rows_at(before[place])]


def _stream(
    name: str, dataset: FusionDataset, rows: Indices, ratio: Fraction, options: FusionOptions, number: int
) -> Stream:
    seed = options.seed + (number << 32)
    sizes = [len(rows)]
    size = (options.batch_size or 0) * options.accumulate
    if options.batch_tokens is not None:
        lengths = token_counts(name, dataset, rows, options)
        budget = options.batch_tokens * options.accumulate
        if budget < lengths.max():
            raise InputError(f"--batch-tokens must be at least {lengths.max():,}, which the longest row has.")
        if budget >= 3 * lengths.max() and not options.balance:
            return Stream(name, rows, TokenBudget(lengths, budget, seed), ratio)
        size = budget // int(lengths.max())
    if options.balance:
        labels = np.unique([dataset.samples[row].label for row in rows], return_inverse=True)[1]
        rows = rows[np.argsort(labels, kind="stable")]
        sizes = np.bincount(labels).tolist()
    order = WeightedRows(sizes, [1] * len(sizes), size, seed)
    order.steps_per_epoch = -(-len(rows) // size)  # A batch of one is fine here.
    return Stream(name, rows, order, ratio)
