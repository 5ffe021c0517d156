"""Suggested labels, and the images that are most useful to label next. A fit takes a fraction of a second.

Kernel ridge regression corrects the zero-shot probabilities (Bendou et al., 2025), so a class needs no example to be
suggested. The order is uncertainty herding (Bae et al., 2025). Shapes: n images, L labelled ones, C classes.
"""

import numpy as np
from numpy.typing import NDArray

from diptych.metrics.ranks import Embeddings, Indices

Scores = NDArray[np.float32]
MOST_EXAMPLES = 2000
_ROWS_FOR_THE_CENTRE = 2000
# These were chosen on validation data of two domains.
_SHARPNESS = 1.0  # of the kernel
_HERDING_SHARPNESS = 3.0
_FOR_A_FIRST_EXAMPLE = 2.0  # beside an image's doubt, which is at most 1
_RIDGE = 0.05
_TRUST_IN_NAMES = 0.5  # before any example
_STEADINESS = 1.0  # of that trust, in examples
_NAME_SHARPNESS = 2.5


class Suggester:
    def __init__(self, collection: Embeddings, names: Embeddings, examples: Indices, labels: Indices) -> None:
        """`examples` are places in the collection, whose order is random. `names` [C,E] embed the classes' names."""
        self._collection = collection
        self._centre = collection[:_ROWS_FOR_THE_CENTRE].mean(0)
        self._names = names - names.mean(0) if len(names) else names
        usual = self._centred(np.arange(min(len(collection), _ROWS_FOR_THE_CENTRE)))
        self._name_scale = _NAME_SHARPNESS / max(float(np.std(usual @ self._names.T)) if len(names) else 0, 1e-6)
        self._has_example = np.bincount(labels, minlength=len(names)) > 0
        chosen = _evenly_by_class(labels, MOST_EXAMPLES)
        self._examples = self._centred(examples[chosen])
        targets = np.eye(len(names), dtype=np.float32)[labels[chosen]]
        kernel = _kernel(self._examples, self._examples, _SHARPNESS)
        inverse = np.linalg.inv(kernel + _RIDGE * np.eye(len(chosen), dtype=np.float32))
        of_targets = inverse @ targets
        of_names = inverse @ self._zero_shot(self._examples)
        # Divided by the diagonal, these are leave-one-out errors. Names that mean nothing so lose their weight.
        errors, help_of_names = (values / np.diag(inverse)[:, None] for values in (of_targets, of_names))
        agreement = float((errors * help_of_names).sum()) + _STEADINESS * _TRUST_IN_NAMES
        self._trust = max(0.0, agreement / (float(np.square(help_of_names).sum()) + _STEADINESS))
        self._weights = of_targets - self._trust * of_names

    def scores(self, places: Indices) -> Scores:
        """[n,C], near 1 for a likely class and near 0 for the others. They are not calibrated."""
        images = self._centred(places)
        return self._trust * self._zero_shot(images) + _kernel(images, self._examples, _SHARPNESS) @ self._weights

    def most_useful(self, candidates: Indices, count: int) -> list[int]:
        """Each stands for many doubtful images that no labelled or earlier one is near.

        A trained classifier knows only the classes that have an example, however plain another's name makes it.
        """
        images = self._centred(candidates)
        scores = self.scores(candidates)
        doubts = 1 - np.clip(margins(scores), 0, 1)
        likeliest = scores.argmax(1) if scores.size else np.zeros(len(scores), np.int64)
        is_wanted = ~self._has_example[likeliest] if scores.size else np.zeros(len(scores), bool)
        kernel = _kernel(images, images, _HERDING_SHARPNESS)
        covered = _kernel(images, self._examples, _HERDING_SHARPNESS).max(1, initial=0)
        chosen: list[int] = []
        for _ in range(min(count, len(candidates))):
            gains = np.maximum(kernel - covered, 0) @ (doubts + np.float32(_FOR_A_FIRST_EXAMPLE) * is_wanted)
            gains[chosen] = -1
            chosen.append(int(gains.argmax()))
            covered = np.maximum(covered, kernel[chosen[-1]])
            is_wanted &= likeliest != likeliest[chosen[-1]]
        return candidates[chosen].tolist()

    def _centred(self, places: Indices) -> Embeddings:
        centred = self._collection[places] - self._centre
        return centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-6)

    def _zero_shot(self, images: Embeddings) -> Scores:
        logits = self._name_scale * images @ self._names.T
        odds = np.exp(logits - logits.max(1, keepdims=True, initial=-np.inf))
        return odds / odds.sum(1, keepdims=True)


def margins(scores: Scores) -> Scores:
    """[n] the best class's lead over the next."""
    best = np.sort(np.pad(scores, ((0, 0), (max(0, 2 - scores.shape[1]), 0))), axis=1)
    return best[:, -1] - best[:, -2]


def _kernel(first: Embeddings, second: Embeddings, sharpness: float) -> Scores:
    return np.exp(sharpness * (first @ second.T - 1))


def _evenly_by_class(labels: Indices, most: int) -> Indices:
    """Where there are too many examples, the large classes give way."""
    order = np.argsort(labels, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return order[np.argsort(ranks, kind="stable")[:most]]
