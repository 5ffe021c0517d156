"""What the frozen encoder already knows of texts. A few hundred pictures could not teach it to a new model.

Shapes: B sequences with up to R regions, A answers, widths E of the encoder and D of the model.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.methods.fusion.sequences import Packed
from diptych.models.layout import Layout
from diptych.models.sending import sent, sent_like

_ANSWER_SHARE = 0.25  # of the encoder's own logits; chosen on validation data


def by_sequence(values: Tensor, packed: Packed) -> tuple[Tensor, Tensor]:
    """Values for the packed regions -> [B,R,C], and [B,R,1] True for a region that is there."""
    rows = packed.order[(packed.order >= packed.words.shape[1]) & (packed.order < packed.words.shape[1] + len(values))]
    layout = Layout.of_lengths(torch.from_numpy(packed.sizes[:, 1]), values.device)
    own = layout.pad(values.index_select(0, sent(rows - packed.words.shape[1], values.device)))
    return own, (own.new_ones(own.shape[:2], dtype=torch.bool) if layout.real is None else layout.real)[:, :, None]


class AnswerEvidence(nn.Module):
    """An answer gains by how well its name fits any region. The question sets how much that counts."""

    names: Tensor  # [A,E] the encoder's vectors, times its scale

    def __init__(self, answers: int, inputs: int, width: int) -> None:
        super().__init__()
        self.register_buffer("names", torch.zeros(answers, inputs))
        self.gate = nn.Linear(width, 1)

    def forward(self, pooled: Tensor, centred: Tensor, packed: Packed) -> Tensor:
        """[B,A]"""
        fits, real = by_sequence(centred @ self.names.T, packed)
        return 2 * _ANSWER_SHARE * self.gate(pooled).sigmoid() * fits.masked_fill(~real, -torch.inf).amax(1)


class TextEvidence(nn.Module):
    """How well the encoder finds a text to fit the picture and its regions, and a learned comparison of the two."""

    mean: Tensor  # of the texts' vectors
    deviation: Tensor
    cosines: Tensor  # [2] the mean and the deviation of the training rows' cosines

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        for name, size in (("mean", inputs), ("deviation", inputs), ("cosines", 2)):
            self.register_buffer(name, torch.ones(size))
        self.text, self.picture = nn.Linear(inputs, width), nn.Linear(inputs, width)
        self.fits, self.out = nn.Linear(3, width), nn.Linear(width, width)

    def forward(self, features: Tensor, standardised: Tensor, packed: Packed) -> Tensor:
        """[B,D]. A sequence's first region is the whole picture."""
        assert packed.meanings is not None
        texts, (regions, real) = sent_like(packed.meanings, self.mean), by_sequence(features, packed)
        fits = (regions @ texts[:, :, None] - self.cosines[0]) / self.cosines[1]  # [B,R,1]
        summary = [fits[:, 0], fits.masked_fill(~real, -torch.inf).amax(1), (fits * real).sum(1) / real.sum(1)]
        product = self.text((texts - self.mean) / self.deviation) * self.picture(
            by_sequence(standardised, packed)[0][:, 0]
        )
        return self.fits(torch.cat(summary, dim=1)) + self.out(F.gelu(product))
