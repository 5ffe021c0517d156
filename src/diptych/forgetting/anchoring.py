"""The loss that holds a model to what its base made of general inputs. Shapes: I pictures, T texts, width E."""

from torch import Tensor
from torch.nn import functional as F

Sides = tuple[Tensor, Tensor]  # [I,E] and [T,E]


def anchor_loss(ours: Sides, base: Sides) -> Tensor:
    """Of how the inputs differ from each other, within each tower and between the two.

    A soft temperature makes a model shift and spread all its vectors. That changes no ranking, so it is left free.
    """
    within = [_disagreement(own - own.mean(0), other - other.mean(0)) for own, other in zip(ours, base, strict=True)]
    own, other = (pictures @ (texts - texts.mean(0)).T for pictures, texts in (ours, base))  # [I,T]
    return within[0] + within[1] + _disagreement(own, other)


def _disagreement(first: Tensor, second: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(first, second).mean()
