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

_ANSWER_WEIGHT = 0.5  # of the encoder's own logits; chosen on validation data, as are the others
_DIRECTIONS = 128
_PAIR_SCALE = 10


def by_sequence(values: Tensor, packed: Packed) -> tuple[Tensor, Tensor]:
    """Values for the packed regions -> [B,R,C], and [B,R,1] True for a region that is there."""
    word_count = packed.words.shape[1]
    rows = packed.order[(packed.order >= word_count) & (packed.order < word_count + len(values))]
    layout = Layout.of_lengths(torch.from_numpy(packed.sizes[:, 1]), values.device)
    padded = layout.pad(values.index_select(0, to_device(rows - word_count, values.device)))
    real = padded.new_ones(padded.shape[:2], dtype=torch.bool) if layout.real is None else layout.real
    return padded, real[:, :, None]


class AnswerEvidence(nn.Module):
    """The encoder classifies each region, and an answer gains by its mean probability. The question gates that."""

    names: Tensor  # [A,E] the encoder's embeddings, times its scale

    def __init__(self, answers: int, inputs: int, width: int) -> None:
        super().__init__()
        self.register_buffer("names", torch.zeros(answers, inputs))
        self.gate = nn.Linear(width, 1)

    def forward(self, pooled: Tensor, centred: Tensor, packed: Packed) -> Tensor:
        """[B,A]"""
        fits, real = by_sequence((centred @ self.names.T).log_softmax(1), packed)
        # 0 if all answers are equally likely
        log_ratios = fits.masked_fill(~real, -torch.inf).logsumexp(1) - (real.sum(1) / len(self.names)).log()
        return 2 * _ANSWER_WEIGHT * self.gate(pooled).sigmoid() * log_ratios


class TextEvidence(nn.Module):
    """How well the encoder finds a text to fit the image and its regions, and a learned comparison of the two."""

    mean: Tensor  # of the texts' embeddings
    deviation: Tensor
    cosines: Tensor  # [2] the mean and the deviation of the training rows' cosines

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        for name, size in (("mean", inputs), ("deviation", inputs), ("cosines", 2)):
            self.register_buffer(name, torch.ones(size))
        self.text = nn.Linear(inputs, width)
        self.picture = nn.Linear(inputs, width)
        self.fits = nn.Linear(3, width)
        self.out = nn.Linear(width, width)

    def forward(self, features: Tensor, standardised: Tensor, packed: Packed) -> Tensor:
        """[B,D]. A sequence's first region is the whole image."""
        assert packed.meanings is not None
        texts = to_device_like(packed.meanings, self.mean)
        regions, real = by_sequence(features, packed)
        fits = (regions @ texts[:, :, None] - self.cosines[0]) / self.cosines[1]  # [B,R,1]
        summary = [fits[:, 0], fits.masked_fill(~real, -torch.inf).amax(1), (fits * real).sum(1) / real.sum(1)]
        projected_texts = self.text((texts - self.mean) / self.deviation)
        whole_images = by_sequence(standardised, packed)[0][:, 0]
        product = projected_texts * self.picture(whole_images)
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
    ridge = max(0.1, 2 * sides.shape[2] / images)  # Few images agree by chance.
    maps, _ = canonical_maps(sides.unbind(), (ridge * sides.var(1, correction=0).mean(1) + 1e-9).tolist())
    return sides.mean(1), torch.stack(maps)[:, :, :_DIRECTIONS].float().contiguous()
