"""What the frozen encoder already knows of texts. A few hundred images could not teach it to a new model.

Shapes: B sequences with up to R regions, A answers, widths E of the encoder and D of the model.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.methods.fusion.sequences import Packed
from diptych.models.canonical import canonical_maps
from diptych.models.layout import Layout
from diptych.models.transfer import to_device, to_device_like

_ANSWER_SHARE = 0.5  # of the encoder's own logits; chosen on validation data, as are the others
_DIRECTIONS, _PAIR_SCALE = 128, 10


def by_sequence(values: Tensor, packed: Packed) -> tuple[Tensor, Tensor]:
    """Values for the packed regions -> [B,R,C], and [B,R,1] True for a region that is there."""
    rows = packed.order[(packed.order >= packed.words.shape[1]) & (packed.order < packed.words.shape[1] + len(values))]
    layout = Layout.of_lengths(torch.from_numpy(packed.sizes[:, 1]), values.device)
    own = layout.pad(values.index_select(0, to_device(rows - packed.words.shape[1], values.device)))
    return own, (own.new_ones(own.shape[:2], dtype=torch.bool) if layout.real is None else layout.real)[:, :, None]


class AnswerEvidence(nn.Module):
    """The encoder names each region, and an answer gains by its share. The question sets how much that counts."""

    names: Tensor  # [A,E] the encoder's embeddings, times its scale

    def __init__(self, answers: int, inputs: int, width: int) -> None:
        super().__init__()
        self.register_buffer("names", torch.zeros(answers, inputs))
        self.gate = nn.Linear(width, 1)

    def forward(self, pooled: Tensor, centred: Tensor, packed: Packed) -> Tensor:
        """[B,A]"""
        fits, real = by_sequence((centred @ self.names.T).log_softmax(1), packed)
        shares = fits.masked_fill(~real, -torch.inf).logsumexp(1) - (real.sum(1) / len(self.names)).log()  # 0 if even
        return 2 * _ANSWER_SHARE * self.gate(pooled).sigmoid() * shares


class TextEvidence(nn.Module):
    """How well the encoder finds a text to fit the image and its regions, and a learned comparison of the two."""

    mean: Tensor  # of the texts' embeddings
    deviation: Tensor
    cosines: Tensor  # [2] the mean and the deviation of the training rows' cosines

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        for name, size in (("mean", inputs), ("deviation", inputs), ("cosines", 2)):
            self.register_buffer(name, torch.ones(size))
        self.text, self.picture = nn.Linear(inputs, width), nn.Linear(inputs, width)
        self.fits, self.out = nn.Linear(3, width), nn.Linear(width, width)

    def forward(self, features: Tensor, standardised: Tensor, packed: Packed) -> Tensor:
        """[B,D]. A sequence's first region is the whole image."""
        assert packed.meanings is not None
        texts, (regions, real) = to_device_like(packed.meanings, self.mean), by_sequence(features, packed)
        fits = (regions @ texts[:, :, None] - self.cosines[0]) / self.cosines[1]  # [B,R,1]
        summary = [fits[:, 0], fits.masked_fill(~real, -torch.inf).amax(1), (fits * real).sum(1) / real.sum(1)]
        product = self.text((texts - self.mean) / self.deviation) * self.picture(
            by_sequence(standardised, packed)[0][:, 0]
        )
        return self.fits(torch.cat(summary, dim=1)) + self.out(F.gelu(product))


class PairEvidence(nn.Module):
    """The cosine of a text and the whole image, along the directions in which the training pairs agree."""

    means: Tensor  # [2,E] of the texts and of the images
    maps: Tensor  # [2,E,K]

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(2, inputs))
        self.register_buffer("maps", torch.zeros(2, inputs, min(inputs, _DIRECTIONS)))

    def forward(self, features: Tensor, packed: Packed) -> Tensor:
        """[B,1]"""
        assert packed.meanings is not None
        sides = torch.stack([to_device_like(packed.meanings, self.means), by_sequence(features, packed)[0][:, 0]])
        texts, images = (sides - self.means[:, None]) @ self.maps  # [B,K] each
        return _PAIR_SCALE * F.cosine_similarity(texts, images)[:, None]


def pair_maps(sides: Tensor, images: int) -> tuple[Tensor, Tensor]:
    """[2,n,E] the embeddings of n pairs -> the buffers of `PairEvidence`."""
    share = max(0.1, 2 * sides.shape[2] / images)  # Few images agree by chance.
    maps, _ = canonical_maps(sides.unbind(), (share * sides.var(1, correction=0).mean(1) + 1e-9).tolist())
    return sides.mean(1), torch.stack(maps)[:, :, :_DIRECTIONS].float().contiguous()
