"""Multi-head attention. Shapes: N tokens, B sequences of length L, width D, H heads of width d."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.models import varlen
from diptych.models.context import LayerCache, Memory
from diptych.models.dropout import dropped
from diptych.models.layout import Layout
from diptych.models.linear import Linear

# The CPU's fused kernel is slow in 16 bits, except for the few queries of a decoding step. Plain products
# keep the attention weights instead, which is affordable up to this length.
_PLAIN_DTYPES = (torch.bfloat16, torch.float16)
_LONGEST_PLAIN = 256
_FEW_QUERIES = 16
_SIMD_FLOATS = 16  # in one vector register


class Attention(nn.Module):
    def __init__(
        self, width: int, heads: int, head_width: int, causal: bool = False, out_width: int | None = None
    ) -> None:
        super().__init__()
        self.heads = heads
        self.head_width = head_width
        self.causal = causal
        self.qkv = Linear(width, 3 * heads * head_width)
        self.out = Linear(heads * head_width, out_width or width)
        self.dropout = 0.0

    def forward(
        self,
        tokens: Tensor,
        layout: Layout,
        queries: Tensor | None = None,
        gates: Tensor | None = None,
        cache: LayerCache | None = None,
    ) -> Tensor:
        """Self-attention, [N,D] -> [N,D]; or with one query for each sequence, [B,D] -> [B,D]."""
        by_channel = None if gates is None else gates.repeat_interleave(self.head_width)
        return self.out(self.activations(tokens, layout, queries, cache), by_channel)

    def activations(
        self, tokens: Tensor, layout: Layout, queries: Tensor | None = None, cache: LayerCache | None = None
    ) -> Tensor:
        """[N or B, H*d]: what the output matrix reads."""
        dropout = self.dropout if self.training else 0.0
        if queries is not None:
            return self._read_with_one_query(queries, layout.pad(tokens), layout, dropout)
        qkv = self.qkv(tokens)
        shape = (3, self.heads, self.head_width)
        if layout.bounds is not None and cache is None and not dropout and varlen.takes(qkv.unflatten(1, shape)):
            return varlen.attend(qkv.unflatten(1, shape), layout.bounds, layout.length, self.causal).flatten(1)
        padded = layout.pad(qkv).unflatten(2, shape)  # [B,L,3,H,d]
        query, key, value = (part.transpose(1, 2) for part in padded.unbind(2))  # [B,H,L,d]
        # Padding comes last, so a causal mask already hides it from every real token.
        visible = None if self.causal or layout.real is None else layout.real[:, None, None]
        if layout.sizes is not None:  # A merged token draws the attention that its parts would.
            visible = layout.sizes.log()[:, None, None].to(query.dtype)
        if cache is not None:
            mixed = _attend(query, *cache.extended(key, value), cache.visible, dropout, causal=False)
        else:
            mixed = _attend(query, key, value, visible, dropout, self.causal)
        return layout.unpad(mixed.transpose(1, 2))

    def mean_key(self) -> tuple[Tensor, Tensor]:
        """The matrix, [d,D], and the bias that give a token's key, averaged over the heads."""
        shape = (3, self.heads, self.head_width)
        return self.qkv.merged_weight().unflatten(0, shape)[1].mean(0), self.qkv.bias.unflatten(0, shape)[1].mean(0)

    def _read_with_one_query(self, queries: Tensor, tokens: Tensor, layout: Layout, dropout: float) -> Tensor:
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
        if layout.real is not None:
            scores = scores.masked_fill(~layout.real[:, None], -torch.inf)
        if layout.sizes is not None:
            scores = scores + layout.sizes.log()[:, None].to(scores.dtype)
        weights = dropped(scores.softmax(2), dropout)
        values = torch.einsum("bhw,hdw->bhd", weights @ tokens, to_value)  # [B,H,d]
        return (values + weights.sum(2, keepdim=True) * value_bias).flatten(1)


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.head_width = head_width
        self.query = Linear(width, heads * head_width)
        self.key = Linear(width, heads * head_width)
        self.value = Linear(width, heads * head_width)
        self.out = Linear(heads * head_width, width)
        self.dropout = 0.0

    def forward(self, tokens: Tensor, layout: Layout, memory: Memory, cache: LayerCache | None = None) -> Tensor:
        """[N,D] -> [N,D]. A lone token of memory has all the weight, so it needs no queries or keys."""
        dropout = self.dropout if self.training else 0.0
        is_lone = memory.tokens.shape[1] == 1
        if is_lone and dropout:
            values = layout.repeat(self.value(memory.tokens[:, 0])).unflatten(1, (self.heads, -1))  # [N,H,d]
            return self.out((values * dropped(values.new_ones(len(values), self.heads, 1), dropout)).flatten(1))
        read = cache.memory if cache is not None and cache.memory is not None else self._read(memory.tokens)
        if cache is not None:
            cache.memory = read
        if is_lone:
            return layout.repeat(read[0])
        bias = None if memory.bias is None else memory.bias[None].to(read.dtype)
        mixed = _attend(self._by_head(layout.pad(self.query(tokens))), read[0], read[1], bias, dropout, causal=False)
        return self.out(layout.unpad(mixed.transpose(1, 2)))

    def _read(self, memory: Tensor) -> Tensor:
        """Keys and values, [2,B,H,M,d]; or for a lone token, the branch's output, [1,B,D]."""
        if memory.shape[1] == 1:
            return self.out(self.value(memory[:, 0]))[None]
        return torch.stack([self._by_head(self.key(memory)), self._by_head(self.value(memory))])

    def _by_head(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(2, (self.heads, self.head_width)).transpose(1, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool) -> Tensor:
    """`mask` is True for what is visible, or else is added to the scores."""
    # A chunk's replay must draw the dropout of its first pass, which had no gradient, and so use the same kernel.
    is_decoding = query.shape[2] < _FEW_QUERIES and not (query.requires_grad or dropout)
    if query.is_cpu and query.dtype in _PLAIN_DTYPES and key.shape[2] <= _LONGEST_PLAIN and not is_decoding:
        return _plain_attention(query, key, value, mask, dropout, causal)
    if dropout and not (query.is_cpu or query.is_cuda):  # An Apple GPU's fused kernel refuses dropout.
        return _plain_attention(query, key, value, mask, dropout, causal)
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, causal)


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool
) -> Tensor:
    scores = (query * query.shape[3] ** -0.5) @ key.transpose(2, 3)  # [B,H,L,L]
    if causal:
        scores = scores + scores.new_full(scores.shape[2:], -torch.inf).triu_(1)
    elif mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if _SIMD_FLOATS <= scores.shape[3] < 2 * _SIMD_FLOATS:  # Softmax is slow on rows that do not fill a register.
        return dropped(scores.float().softmax(3).to(value.dtype), dropout) @ value
    return dropped(scores.softmax(3), dropout) @ value
