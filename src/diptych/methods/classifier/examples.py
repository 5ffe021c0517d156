"""Labelled embeddings. Shapes: N images, V views of each, C classes, embeddings of width E."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.data.dataset import Dataset

_VALUES_AT_ONCE = 1 << 21


class Pooled(NamedTuple):
    """Around the image tower's last matrix."""

    inputs: Tensor  # [V,N,I]
    outputs: Tensor  # [V,N,E] the embeddings before they are normalised


class Change(NamedTuple):
    """A low-rank change of that matrix."""

    down: Tensor  # [rank,I]
    up: Tensor  # [E,rank]

    def embeddings(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        return F.normalize(outputs + inputs @ self.down.T @ self.up.T, dim=-1)


@dataclass(frozen=True)
class Examples:
    views: Tensor  # [V,N,E]; the first is the image itself
    labels: Tensor  # [N,K] classes, padded with C. A class that is not trained on counts as padding.
    classes: int
    is_multi_label: bool
    names: Tensor | None = None  # [C,E] the embeddings of the classes' names
    pooled: Pooled | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def embeddings(self) -> Tensor:
        return self.views[0]

    def has(self, rows: Tensor) -> Tensor:
        """[n,C] of 0 and 1."""
        return torch.zeros(len(rows), self.classes + 1).scatter_(1, self.labels[rows], 1.0)[:, :-1]

    def targets(self, rows: Tensor) -> Tensor:
        """[n,C]. Where an image can have but one label, several share its weight."""
        has = self.has(rows)
        return has if self.is_multi_label else has / has.sum(1, keepdim=True).clamp(min=1)

    def counts(self, rows: Tensor) -> Tensor:
        return self.labels[rows].flatten().bincount(minlength=self.classes + 1)[:-1].float()

    def chunks(self, rows: Tensor) -> Iterator[Tensor]:
        return iter(rows.split(max(1, _VALUES_AT_ONCE // (self.classes + self.views.shape[2]))))

    def means(self, rows: Tensor, views: int = 1) -> Tensor:
        """[C,E] over the first `views`. A class without an image gets the mean of the others."""
        counts = self.counts(rows)
        sums = sum(self.has(chunk).T @ self.views[:views, chunk].mean(0) for chunk in self.chunks(rows))
        means = sums / counts.clamp(min=1)[:, None]
        return torch.where(counts[:, None] > 0, means, means[counts > 0].mean(0))

    def changed(self, change: Change | None) -> "Examples":
        if change is None:
            return self
        assert self.pooled is not None
        return replace(self, views=change.embeddings(*self.pooled))


def label_table(dataset: Dataset, classes: Sequence[str]) -> Tensor:
    """`Examples.labels` for the dataset's images."""
    number = {name: place for place, name in enumerate(classes)}
    links = {(dataset.places[row.key], number[row.label]) for row in dataset.samples if row.label in number}
    images, labels = np.array(sorted(links), np.int64).reshape(-1, 2).T
    columns = np.arange(len(images)) - np.searchsorted(images, images)
    table = np.full((len(dataset.images), columns.max(initial=0) + 1), len(classes))
    table[images, columns] = labels
    return torch.from_numpy(table)
