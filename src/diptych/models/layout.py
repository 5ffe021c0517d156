"""Where the sequences of a batch lie among its tokens.

Hidden states are always [N,D]: N tokens of width D, one sequence after another, without padding.
Only attention needs them as B sequences of length L. It pads them for that moment, if its kernel needs that.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.models import varlen
from diptych.models.transfer import to_device

ROWS_ROUNDED_TO = 64


def rounded_rows(tokens: Tensor) -> int:
    """In 16 bits, oneDNN compiles and keeps a kernel for each number of rows, so there should be few."""
    if tokens.is_cpu and torch.is_autocast_enabled("cpu"):
        return len(tokens) + (-len(tokens) % ROWS_ROUNDED_TO)
    return len(tokens)


@dataclass(frozen=True)
class Layout:
    batch: int
    length: int
    # All three are None when every sequence has the full length.
    real: Tensor | None = None  # [B,L] True for a token, False for padding
    places: Tensor | None = None  # [N] each token's place among the B*L
    ends: Tensor | None = None  # [B] one past each sequence's last token
    bounds: Tensor | None = None  # [B+1] 0 and then `ends`, in int32; only where attention needs no padding
    sizes: Tensor | None = None  # [B,L] once tokens are merged, how many each stands for
    may_merge: bool = True  # False where each token has to keep its place

    @classmethod
    def of_lengths(cls, lengths: Tensor, device: torch.device) -> "Layout":
        """`lengths` is on the CPU, so that an accelerator is never waited for."""
        longest = int(lengths.max())
        if int(lengths.min()) == longest:
            return cls(len(lengths), longest)
        real = torch.arange(longest) < lengths[:, None]
        places = real.flatten().nonzero().squeeze(1)
        real, places, ends = (to_device(part, device) for part in (real, places, lengths.cumsum(0)))
        bounds = F.pad(ends, (1, 0)).int() if varlen.is_offered(device) else None
        return cls(len(lengths), longest, real, places, ends, bounds)

    def with_sizes(self, sizes: Tensor | None) -> "Layout":
        """After a block that may have merged tokens."""
        return self if sizes is None else Layout(self.batch, sizes.shape[1], sizes=sizes)

    def rounded_up(self, multiple: int) -> "Layout":
        """With some of the padding's places after the tokens' own, as far as there are any. Attention ignores them."""
        if self.real is None or self.places is None:
            return self
        spare = (~self.real).flatten().nonzero()[: -len(self.places) % multiple, 0]
        return replace(self, places=torch.cat([self.places, spare]))

    def pad(self, tokens: Tensor) -> Tensor:
        """[N,C] -> [B,L,C], with zeros as padding."""
        if self.places is not None:
            tokens = tokens.new_zeros(self.batch * self.length, tokens.shape[1]).index_copy_(0, self.places, tokens)
        return tokens.view(self.batch, self.length, -1)

    def unpad(self, sequences: Tensor) -> Tensor:
        """[B,L,...] -> [N,C]"""
        tokens = sequences.reshape(self.batch * self.length, -1)
        return tokens if self.places is None else tokens.index_select(0, self.places)

    def pick(self, tokens: Tensor, which: str) -> Tensor:
        """[N,C] -> [B,C]: each sequence's `first` or `last` token."""
        if self.ends is None:
            return self.pad(tokens)[:, 0 if which == "first" else -1]
        rows = self.ends - 1 if which == "last" else torch.cat([self.ends.new_zeros(1), self.ends[:-1]])
        return tokens.index_select(0, rows)

    def mean(self, tokens: Tensor) -> Tensor:
        """[N,C] -> [B,C]"""
        if self.sizes is not None:
            return (self.pad(tokens) * self.sizes[:, :, None]).sum(1) / self.sizes.sum(1, keepdim=True)
        sums = self.pad(tokens).sum(1)
        return sums / (self.length if self.real is None else self.real.sum(1, keepdim=True))

    def repeat(self, values: Tensor) -> Tensor:
        """[B,C] -> [N,C]: a sequence's value at each of its tokens."""
        return self.unpad(values[:, None].expand(-1, self.length, -1))

    def split(self, tokens: Tensor) -> tuple[Tensor, ...]:
        return tokens.split(self.length if self.real is None else self.real.sum(1).tolist())


@dataclass(frozen=True)
class Tokens:
    """A batch on its way through a tower."""

    hidden: Tensor  # [N,D]
    layout: Layout
