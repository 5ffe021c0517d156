"""A trained classifier on an encoder's image embeddings. Imports no torch.

Shapes: N images, C classes, embeddings of width E.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from diptych.data.arrays import reading_arrays
from diptych.errors import InputError, suggest
from diptych.metrics.ranks import Embeddings

HEAD_FILE = "classifier.npz"
FORMAT_VERSION = 1
NEVER_REJECTS = -1.0  # as a least likeness


@dataclass(frozen=True, eq=False)
class ClassHead:
    labels: tuple[str, ...]
    weight: Embeddings  # [C,E]
    bias: Embeddings  # [C]
    is_multi_label: bool
    centres: Embeddings  # [C,E] each class's mean embedding, at unit length
    least_likeness: float  # An image with a lower cosine to every centre is unfamiliar.

    def logits(self, embeddings: Embeddings) -> NDArray[np.float64]:
        return (embeddings @ self.weight.T + self.bias).astype(np.float64)

    def scores(self, embeddings: Embeddings, labels: Sequence[str]) -> NDArray[np.float64]:
        """[N,labels] probabilities, given that the image has one of these labels if it can have but one."""
        places = {label: place for place, label in enumerate(self.labels)}
        return probabilities(self.logits(embeddings)[:, [places[label] for label in labels]], self.is_multi_label)

    def likeness(self, embeddings: Embeddings) -> Embeddings:
        return np.asarray((embeddings @ self.centres.T).max(1))

    def is_unfamiliar(self, embeddings: Embeddings) -> NDArray[np.bool_]:
        return self.likeness(embeddings) < self.least_likeness

    def check(self, labels: Sequence[str], multi_label: bool, templates: object) -> None:
        """Refuses what only a zero-shot model can do."""
        known = set(self.labels)
        if unknown := [label for label in labels if label not in known]:
            raise InputError(
                f"This classifier has no class '{unknown[0]}'.{suggest(unknown[0], self.labels)} "
                "For classes that it was not trained on, use its encoder."
            )
        if multi_label and not self.is_multi_label:
            raise InputError("This classifier was trained to give each image one label, so it cannot judge each alone.")
        if templates:
            raise InputError("--templates would have no effect: a trained classifier embeds no class names.")

    def moved(self, old: Embeddings, new: Embeddings) -> "ClassHead":
        """For a shrunk encoder, from some images' embeddings before and after. A ridge regression mends the logits."""
        mean = new.mean(0)
        centred = (new - mean).astype(np.float64)
        errors = (old - new) @ self.weight.T  # [N,C]
        kernel = centred @ centred.T
        ridge = kernel.diagonal().mean() + 1e-12
        change = np.linalg.solve(kernel + ridge * np.eye(len(new)), errors - errors.mean(0)).T @ centred  # [C,E]
        weight = (self.weight + change).astype(np.float32)
        head = replace(self, weight=weight, bias=(self.bias + errors.mean(0) - change @ mean).astype(np.float32))
        if self.least_likeness == NEVER_REJECTS:
            return head
        # The threshold lies in the lower tail, so it follows the spread as well as the mean.
        was = self.likeness(old)
        now = self.likeness(new)
        spread = max(1.0, float(now.std() / (was.std() + 1e-6)))
        return replace(head, least_likeness=float(now.mean() + spread * (self.least_likeness - was.mean())))

    def write(self, folder: Path) -> None:
        np.savez(folder / HEAD_FILE, format_version=FORMAT_VERSION, **vars(self))

    @classmethod
    def read(cls, folder: Path, width: int) -> "ClassHead | None":
        if not (folder / HEAD_FILE).is_file():
            return None
        with reading_arrays(folder / HEAD_FILE, FORMAT_VERSION) as stored:
            labels = tuple(map(str, stored["labels"]))
            weight, bias, centres = (stored[name].astype(np.float32) for name in ("weight", "bias", "centres"))
            if not weight.shape == centres.shape == (len(labels), width) or bias.shape != (len(labels),):
                raise ValueError("it does not fit the model")
            return cls(labels, weight, bias, bool(stored["is_multi_label"]), centres, float(stored["least_likeness"]))


def probabilities(logits: NDArray[np.floating], is_multi_label: bool) -> NDArray[np.float64]:
    total = np.logaddexp(0, logits) if is_multi_label else np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return np.asarray(np.exp(logits - total), np.float64)
