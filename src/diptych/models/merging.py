"""Token merging (Bolya et al., 2023). Shapes: B sequences of length L, width D, A even and O odd places.

Two things differ from the paper. Merging two tokens costs more the longer they are, which spares those that gather
a whole image's content. And a merged token keeps its parts' mean length (Kim et al., 2024).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.models.layout import Layout

NEVER = 1e30  # the cost of a merge that is not allowed


def merge_tokens(hidden: Tensor, layout: Layout, keys: Tensor, count: int) -> tuple[Tensor, Layout]:
    """[N,D] with `count` fewer tokens in each sequence. Tokens are alike if their `keys`, [N,d], are."""
    tokens = layout.pad(hidden)
    length = layout.length - count
    sizes = tokens.new_ones(layout.batch, layout.length) if layout.sizes is None else layout.sizes
    norms = tokens.norm(dim=2)
    places = _new_places(layout.pad(keys).detach(), norms.detach(), count)

    def summed(values: Tensor) -> Tensor:
        rows = places + length * torch.arange(layout.batch, device=places.device)[:, None]
        sums = values.new_zeros(layout.batch * length, values.shape[2])
        return sums.index_add(0, rows.flatten(), values.flatten(0, 1))

    merged_sizes, norm_sums = summed(torch.stack([sizes, sizes * norms], dim=2)).unbind(1)
    merged = F.normalize(summed(tokens * sizes[:, :, None]), dim=1) * (norm_sums / merged_sizes)[:, None]
    return merged, Layout(layout.batch, length, sizes=merged_sizes.detach().view(layout.batch, length))


def _new_places(keys: Tensor, norms: Tensor, count: int) -> Tensor:
    """[B,L] where each token ends up. The cheapest even tokens join an odd one, and the order is kept."""
    length = keys.shape[1]
    keys = F.normalize(keys, dim=2)
    costs = (1 - keys[:, ::2] @ keys[:, 1::2].mT) * norms[:, ::2, None] * norms[:, None, 1::2]  # [B,A,O]
    least, partners = (costs + forbidden_merges(length).to(costs)).min(2)
    sources = least.argsort(dim=1, stable=True)[:, :count]
    own = torch.arange(length, device=keys.device).expand(len(keys), -1)
    targets = own.scatter(1, 2 * sources, 2 * partners.gather(1, sources) + 1)
    return ((targets == own).cumsum(1) - 1).gather(1, targets)


def forbidden_merges(length: int) -> Tensor:
    """[A,O] costs that keep the first and the last token as they are, since pooling may read either."""
    is_end = torch.zeros(length, dtype=torch.bool)
    is_end[[0, -1]] = True
    return NEVER * (is_end[::2, None] | is_end[None, 1::2])
