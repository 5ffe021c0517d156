"""Multi-head attention. Shapes: N tokens, B sequences of length L, width D, H heads of width d."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.models.layout import Layout
from diptych.models.linear import Linear

# The CPU's fused kernel has a slow backward pass in 16 bits. Plain products keep the attention
# weights instead, which is affordable up to this length.
_PLAIN_DTYPES, _LONGEST_PLAIN = (torch.bfloat16, torch.float16), 256


class Attention(nn.Module):
    def __init__(
        self, width: int, heads: int, head_width: int, causal: bool = False, out_width: int | None = None
    ) -> None:
        super().__init__()
        self.heads, self.head_width, self.causal = heads, head_width, causal
        self.qkv = Linear(width, 3 * heads * head_width)
        self.out = Linear(heads * head_width, out_width or width)
        self.dropout = 0.0

    def forward(
        self, tokens: Tensor, layout: Layout, queries: Tensor | None = None, gates: Tensor | None = None
    ) -> Tensor:
        """Self-attention, [N,D] -> [N,D]; or with one query for each sequence, [B,D] -> [B,D]."""
        by_channel = None if gates is None else gates.repeat_interleave(self.head_width)
        return self.out(self.activations(tokens, layout, queries), by_channel)

    def activations(self, tokens: Tensor, layout: Layout, queries: Tensor | None = None) -> Tensor:
        """[N or B, H*d]: what the output matrix reads."""
        dropout = self.dropout if self.training else 0.0
        if queries is not None:
            return self._read_with_one_query(queries, layout.pad(tokens), layout.real, dropout)
        qkv = layout.pad(self.qkv(tokens)).unflatten(2, (3, self.heads, self.head_width))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))  # [B,H,L,d]
        # Padding comes last, so a causal mask already hides it from every real token.
        visible = None if self.causal or layout.real is None else layout.real[:, None, None]
        if query.is_cpu and query.requires_grad and query.dtype in _PLAIN_DTYPES and layout.length <= _LONGEST_PLAIN:
            mixed = _plain_attention(query, key, value, visible, dropout, self.causal)
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, visible, dropout, self.causal)
        return layout.unpad(mixed.transpose(1, 2))

    def _read_with_one_query(self, queries: Tensor, tokens: Tensor, real: Tensor | None, dropout: float) -> Tensor:
        """Attend without projecting any token, which would cost D/H times as much.

        q·(Wk x) = (Wkᵀ q)·x and Σ a (Wv x) = Wv Σ a x, so both matrices act once for each sequence.
        The key's bias shifts all scores alike and drops out of the softmax.
        """
        shape = (3, self.heads, self.head_width)
        to_query, to_key, to_value = self.qkv.merged_weight().unflatten(0, shape).unbind()  # [H,d,D]
        query_bias, _, value_bias = self.qkv.bias.unflatten(0, shape).unbind()  # [H,d]
        query = F.linear(queries, to_query.flatten(0, 1), query_bias.flatten()).unflatten(1, shape[1:])  # [B,H,d]
        probes = torch.einsum("bhd,hdw->bhw", query * self.head_width**-0.5, to_key)  # [B,H,D]
        scores = probes @ tokens.transpose(1, 2)  # [B,H,L]
        if real is not None:
            scores = scores.masked_fill(~real[:, None], -torch.inf)
        weights = F.dropout(scores.softmax(2), dropout)
        values = torch.einsum("bhw,hdw->bhd", weights @ tokens, to_value)  # [B,H,d]
        return (values + weights.sum(2, keepdim=True) * value_bias).flatten(1)


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, dropout: float, causal: bool
) -> Tensor:
    scores = (query * query.shape[3] ** -0.5) @ key.transpose(2, 3)  # [B,H,L,L]
    if causal:
        scores = scores + scores.new_full(scores.shape[2:], -torch.inf).triu_(1)
    elif visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return F.dropout(scores.softmax(3), dropout) @ value
