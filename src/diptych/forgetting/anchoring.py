"""The loss that holds a model to what its base made of general inputs. Shapes: I images, T texts, width E."""

from torch import Tensor, nn
from torch.nn import functional as F

from diptych.models.dual_encoder import count_parameters

_SMALLEST_GENERAL_MODEL = 10_000_000  # parameters


Sides = tuple[Tensor, Tensor]  # [I,E] and [T,E]
# Beside the images' term. Held more firmly, class names no longer follow the captions that use them.
_TEXT_WEIGHT = 0.3
_CROSS_WEIGHT = 0.3


def anchor_loss(ours: Sides, base: Sides) -> Tensor:
    """Of how the inputs differ from each other, within each tower and between the two.

    A soft temperature makes a model shift and spread all its embeddings. That changes no ranking, so it is left free.
    """
    images, texts = (_disagreement(_centred(own), _centred(other)) for own, other in zip(ours, base, strict=True))
    cross = _disagreement(ours[0] @ _centred(ours[1]).T, base[0] @ _centred(base[1]).T)  # of [I,T]
    return images + _TEXT_WEIGHT * texts + _CROSS_WEIGHT * cross


def _centred(embeddings: Tensor) -> Tensor:
    return embeddings - embeddings.mean(0)


def _disagreement(first: Tensor, second: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(first, second).mean()


def is_general(model: nn.Module) -> bool:
    """A smaller pretrained model was made for one domain, and has nothing else to keep."""
    return count_parameters(model) >= _SMALLEST_GENERAL_MODEL
