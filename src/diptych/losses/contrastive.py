"""Softmax (CLIP) and sigmoid (SigLIP) losses, in row blocks so that the full matrix never exists.

Shapes: I distinct images, T distinct texts, E embedding width, P pairs in the batch.
In a distributed run, each rank is given the whole batch and computes its own rows of the matrix.
The mean of what they return is the batch's loss.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from diptych.distributed import current_world
from diptych.losses.gathering import gather_rows
from diptych.models.transfer import to_device

_LOGITS_PER_BLOCK = 1 << 23
# Far below any logit, but finite: a row without negatives must not give NaN.
_EXCLUDED = -1e9


@dataclass(frozen=True)
class Matches:
    """Which images and texts belong together, as (image, text) index pairs on the CPU."""

    pairs: Tensor  # [P,2] the batch's rows
    known: Tensor  # [K,2] every true combination, each once, `pairs` included: never used as a negative


class Contrast(NamedTuple):
    loss: Tensor
    accuracy: Tensor  # fraction of pairs whose text beats every wrong text of their image


def softmax_loss(
    images: Tensor, texts: Tensor, scale: Tensor, matches: Matches, block_rows: int | None = None
) -> Contrast:
    """Cross-entropy of each pair against its image's wrong texts and its text's wrong images.

    Without repeats this is CLIP's loss: softplus(logsumexp(wrong) - z) = logsumexp(all) - z.
    """

    def block_terms(rows: Tensor, known: Tensor, texts: Tensor) -> tuple[Tensor, ...]:
        logits = _without(rows @ texts.T, known)  # [block,T]
        return logits.logsumexp(1), logits.logsumexp(0), logits.detach().amax(1)

    images, matches, weight = _local_rows(images, matches)
    scaled = images * scale
    per_image = []
    hardest = []
    per_text = texts.new_full((len(texts),), _EXCLUDED)
    for rows, columns, row_maxima in _over_blocks(block_terms, scaled, texts, matches, block_rows):
        per_image.append(rows)
        hardest.append(row_maxima)
        per_text = torch.logaddexp(per_text, columns)
    per_text = gather_rows(per_text[None]).logsumexp(0)
    image_of, text_of = to_device(matches.pairs, images.device).unbind(1)
    true = _pair_logits(scaled, texts, matches.pairs)  # [P]
    image_side = F.softplus(torch.cat(per_image).index_select(0, image_of) - true)
    text_side = F.softplus(per_text.index_select(0, text_of) - true)
    return Contrast((image_side + text_side).sum() * weight / 2, (true > torch.cat(hardest)[image_of]).sum() * weight)


def sigmoid_loss(
    images: Tensor, texts: Tensor, scale: Tensor, bias: Tensor, matches: Matches, block_rows: int | None = None
) -> Contrast:
    """A yes-or-no loss for the batch's pairs and for every wrong combination, divided by the pairs."""

    def block_terms(rows: Tensor, known: Tensor, texts: Tensor) -> tuple[Tensor, ...]:
        logits = _without(rows @ texts.T + bias, known)  # [block,T]
        return F.softplus(logits).sum(), logits.detach().amax(1)

    images, matches, weight = _local_rows(images, matches)
    scaled = images * scale
    wrong, hardest = zip(*_over_blocks(block_terms, scaled, texts, matches, block_rows), strict=True)
    true = _pair_logits(scaled, texts, matches.pairs) + bias  # [P]
    loss = (torch.stack(wrong).sum() + F.softplus(-true).sum()) * weight
    return Contrast(loss, (true > torch.cat(hardest)[to_device(matches.pairs[:, 0], images.device)]).sum() * weight)


def _local_rows(images: Tensor, matches: Matches) -> tuple[Tensor, Matches, float]:
    """This rank's images with their matches, and the weight of a pair in its loss."""
    world = current_world()
    local = world.part(len(images))
    pairs, known = (
        links[(links[:, 0] >= local.start) & (links[:, 0] < local.stop)] - torch.tensor([local.start, 0])
        for links in (matches.pairs, matches.known)
    )
    return images[local], Matches(pairs, known), world.size / len(matches.pairs)


def _over_blocks(
    terms: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]],
    images: Tensor,
    texts: Tensor,
    matches: Matches,
    block_rows: int | None,
) -> Iterator[tuple[Tensor, ...]]:
    block_rows = block_rows or max(1, _LOGITS_PER_BLOCK // len(texts))
    if block_rows >= len(images):
        yield terms(images, to_device(matches.known, images.device), texts)
        return
    for number, rows in enumerate(images.split(block_rows)):
        known = matches.known[matches.known[:, 0] // block_rows == number] - torch.tensor([number * block_rows, 0])
        # The block's logits are dropped here and computed again in the backward pass.
        yield checkpoint(
            terms, rows, to_device(known, images.device), texts, use_reentrant=False, preserve_rng_state=False
        )


def _without(logits: Tensor, known: Tensor) -> Tensor:
    return logits.index_put_(tuple(known.unbind(1)), logits.new_full((), _EXCLUDED))


def _pair_logits(images: Tensor, texts: Tensor, pairs: Tensor) -> Tensor:
    # Unlike indexing with brackets, index_select has a repeatable backward pass on a CPU.
    image_of, text_of = to_device(pairs, images.device).unbind(1)
    return (images.index_select(0, image_of) * texts.index_select(0, text_of)).sum(1)
