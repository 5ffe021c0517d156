"""Our towers as ONNX graphs. Shapes: B sequences of length L, Q queries, width D, H heads of width d.

The towers' own forward pass packs tokens by their lengths, which cannot be traced with a free batch size. Here
sequences are padded to [B,L,D].
"""

import torch
from torch import Tensor, nn

from diptych.exporters.onnx_graph import Graph, Value
from diptych.exporters.onnx_merging import merge_tokens
from diptych.models.attention import Attention
from diptych.models.image_tower import ImageTower, sincos_positions
from diptych.models.mlp import Mlp
from diptych.models.text_tower import TextTower
from diptych.models.transformer import Block

_MASKED = -1e9  # added to a score; minus infinity would give NaN for a row that is all padding


def build_image_tower(graph: Graph, tower: ImageTower) -> Value:
    config = tower.config
    rules = config.preprocess
    grid = config.grid
    side = config.patch_size
    width = config.transformer.width
    pixels = graph.input("pixels", "UINT8", ["batch", rules.size, rules.size, 3])
    if grid * side < rules.size:
        pixels = graph.op("Slice", pixels, [0, 0], [grid * side] * 2, [1, 2])
    patches = graph.op("Reshape", graph.cast(pixels, "FLOAT"), [0, grid, side, grid, 3 * side])
    patches = graph.op("Reshape", graph.op("Transpose", patches, perm=[0, 1, 3, 2, 4]), [0, grid**2, 3 * side**2])
    mean, std = torch.tensor([rules.mean, rules.std]).repeat(1, side**2)
    patches = graph.op("Sub", graph.op("Mul", patches, 1 / (255 * std)), mean / std)
    positions = sincos_positions(grid, width, tower.device) if tower.positions is None else tower.positions
    hidden = graph.op("Add", graph.linear(patches, tower.patches.weight, tower.patches.bias, exact=True), positions)
    if tower.class_token is not None:
        hidden = graph.op("Concat", _for_each(graph, tower.class_token, hidden), hidden, axis=1)
    hidden, sizes = _encode(graph, tower, hidden, None, config.tokens)
    if (pooler := tower.pooler) is not None:
        query = _for_each(graph, pooler.query, hidden)
        pooled = _attend(graph, pooler.attention, query, hidden, _size_bias(graph, sizes))  # [B,1,D]
        hidden = graph.op("Add", pooled, _mlp(graph, pooler.mlp, _norm(graph, pooler.mlp_norm, pooled)))
    return _project(graph, tower, hidden, sizes)


def build_text_tower(graph: Graph, tower: TextTower) -> Value:
    config = tower.config
    if config.attends_to_padding:
        ids = graph.input("input_ids", "INT64", ["batch", config.positions])
        real = None
        hidden = graph.op("Add", _token_embeddings(graph, tower, ids), tower.positions)
    else:
        ids = graph.input("input_ids", "INT64", ["batch", "length"])
        mask = graph.input("attention_mask", "INT64", ["batch", "length"])
        real = graph.cast(mask, "FLOAT")  # [B,L] 1 for a token, 0 for the padding after the text
        used = graph.op("Slice", tower.positions, [0], graph.op("Shape", ids, start=1))
        hidden = graph.op("Add", _token_embeddings(graph, tower, ids), used)
    hidden, sizes = _encode(graph, tower, hidden, real, config.positions)
    return _project(graph, tower, hidden, sizes if real is None else graph.op("Unsqueeze", real, [1]))


def _token_embeddings(graph: Graph, tower: TextTower, ids: Value) -> Value:
    if tower.config.compact_words is None:
        return graph.look_up(tower.words, ids)
    places = graph.op("Gather", tower.word_places, ids)
    exact = len(tower.words)
    codes = graph.look_up(tower.word_codes, graph.op("Max", graph.op("Sub", places, exact), 0))
    whole = graph.look_up(tower.words, graph.op("Min", places, exact - 1))
    is_exact = graph.op("Unsqueeze", graph.op("Less", places, exact), [-1])
    return graph.op("Where", is_exact, whole, graph.op("MatMul", codes, tower.word_basis))


def _encode(
    graph: Graph, tower: ImageTower | TextTower, hidden: Value, real: Value | None, tokens: int
) -> tuple[Value, Value | None]:
    """[B,L,D] -> [B,L,D]; or [B,1,D] where one token is pooled, which the last block computes alone.

    Also returns the sizes of merged tokens, [B,1,L]. A tower that merges has as many `tokens` for every input.
    """
    sizes = None
    padding = None  # [B,1,1,L]
    if real is not None:
        padding = graph.op("Unsqueeze", graph.op("Mul", graph.op("Sub", 1.0, real), _MASKED), [1, 2])
    mask = padding
    last_mask = padding
    if tower.config.transformer.causal:
        length = graph.op("Shape", hidden, start=1, end=2)
        mask = graph.op("Trilu", graph.op("Expand", _MASKED, graph.op("Concat", length, length, axis=0)), 1)  # [L,L]
        # The last token sees the whole text, and the first only itself.
        if tower.pooling != "last":
            last_mask = graph.op("Slice", mask, [0], [1]) if tower.pooling == "first" else mask
    hidden = _norm(graph, tower.input_norm, hidden)
    for number, block in enumerate(tower.transformer.blocks):
        assert isinstance(block, Block)
        is_last = number == tower.depth - 1
        if count := block.shape.tokens_merged(tokens):
            keys = hidden if block.post_norm else _norm(graph, block.attention_norm, hidden)
            if block.attention is not None:
                keys = graph.linear(keys, *block.attention.mean_key(), exact=True)
            hidden, sizes = merge_tokens(graph, hidden, sizes, keys, tokens, count)
            tokens -= count
            mask = _size_bias(graph, sizes)
            last_mask = mask
        source = hidden if block.post_norm else _norm(graph, block.attention_norm, hidden)
        queries = source
        if is_last and tower.pooled_token is not None:
            hidden = _pick(graph, hidden, tower.pooled_token, real)
            queries = _pick(graph, source, tower.pooled_token, real)
        hidden = _attention_branch(graph, block, hidden, queries, source, last_mask if is_last else mask)
        # In SigLIP, this MLP's outlying activations would cause most of int8's error.
        hidden = _mlp_branch(graph, block, hidden, exact=number == 0 and isinstance(tower, ImageTower))
    return _norm(graph, tower.final_norm, hidden), sizes


def _size_bias(graph: Graph, sizes: Value | None) -> Value | None:
    return None if sizes is None else graph.op("Unsqueeze", graph.op("Log", sizes), [1])


def _attention_branch(
    graph: Graph, block: Block, hidden: Value, queries: Value, source: Value, mask: Value | None
) -> Value:
    update = _attend(graph, block.attention, queries, source, mask) if block.attention else block.attention_bias
    hidden = _add(graph, hidden, update, block.attention_scale)
    return _norm(graph, block.attention_norm, hidden) if block.post_norm else hidden


def _mlp_branch(graph: Graph, block: Block, hidden: Value, exact: bool) -> Value:
    source = hidden if block.post_norm else _norm(graph, block.mlp_norm, hidden)
    update = _mlp(graph, block.mlp, source, exact) if block.mlp else block.mlp_bias
    hidden = _add(graph, hidden, update, block.mlp_scale)
    return _norm(graph, block.mlp_norm, hidden) if block.post_norm else hidden


def _add(graph: Graph, hidden: Value, update: Value | Tensor | None, scale: Tensor | None) -> Value:
    if update is None:
        return hidden
    return graph.op("Add", hidden, update if scale is None else graph.op("Mul", update, scale))


def _attend(graph: Graph, attention: Attention, queries: Value, source: Value, mask: Value | None) -> Value:
    """[B,Q,D] reads [B,L,D] -> [B,Q,D]"""
    weights = attention.qkv.weight.chunk(3)
    biases = attention.qkv.bias.chunk(3)

    def heads(tokens: Value, part: int, order: list[int], scale: float = 1.0) -> Value:
        projected = graph.linear(tokens, scale * weights[part], scale * biases[part])
        split = graph.op("Reshape", projected, [0, 0, attention.heads, attention.head_width])
        return graph.op("Transpose", split, perm=order)

    query = heads(queries, 0, [0, 2, 1, 3], attention.head_width**-0.5)  # [B,H,Q,d]
    scores = graph.op("MatMul", query, heads(source, 1, [0, 2, 3, 1]))  # [B,H,Q,L]
    probabilities = graph.op("Softmax", scores if mask is None else graph.op("Add", scores, mask), axis=-1)
    mixed = graph.op("Transpose", graph.op("MatMul", probabilities, heads(source, 2, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    joined = graph.op("Reshape", mixed, [0, 0, attention.heads * attention.head_width])
    return graph.linear(joined, attention.out.weight, attention.out.bias)


def _mlp(graph: Graph, mlp: Mlp, tokens: Value, exact: bool = False) -> Value:
    if mlp.activation == "swiglu":
        halves = zip(mlp.up.weight.chunk(2), mlp.up.bias.chunk(2), strict=True)
        gates, values = (graph.linear(tokens, weight, bias, exact) for weight, bias in halves)
        hidden = graph.op("Mul", graph.op("Mul", gates, graph.op("Sigmoid", gates)), values)
    else:
        hidden = graph.linear(tokens, mlp.up.weight, mlp.up.bias, exact)
    if mlp.activation == "quick_gelu":
        hidden = graph.op("Mul", hidden, graph.op("Sigmoid", graph.op("Mul", hidden, 1.702)))
    elif mlp.activation == "relu":
        hidden = graph.op("Relu", hidden)
    elif mlp.activation != "swiglu":
        hidden = graph.op("Gelu", hidden, approximate="tanh" if mlp.activation == "gelu_tanh" else "none")
    return graph.linear(hidden, mlp.down.weight, mlp.down.bias, exact)


def _project(graph: Graph, tower: ImageTower | TextTower, hidden: Value, weights: Value | None) -> Value:
    """[B,L or 1,D] -> [B,E] unit vectors. `weights`, [B,1,L], are the tokens' in a mean."""
    if tower.pooling == "mean" and weights is not None:
        hidden = graph.op("MatMul", graph.op("Div", weights, graph.op("ReduceSum", weights, [2])), hidden)
    pooled = graph.op("ReduceMean", hidden, [1], keepdims=0)
    if isinstance(tower.projection, nn.Linear):
        pooled = graph.linear(pooled, tower.projection.weight, tower.projection.bias, exact=True)
    return graph.op("Div", pooled, graph.op("Max", graph.op("ReduceL2", pooled, [1]), 1e-12))


def _pick(graph: Graph, tokens: Value, which: str, real: Value | None) -> Value:
    """[B,L,D] -> [B,1,D]"""
    if which == "first" or real is None:
        return graph.op("Gather", tokens, [0 if which == "first" else -1], axis=1)
    last = graph.op("Sub", graph.cast(graph.op("ReduceSum", real, [1]), "INT64"), 1)  # [B,1]
    return graph.op("GatherND", tokens, graph.op("Unsqueeze", last, [2]), batch_dims=1)


def _norm(graph: Graph, norm: nn.Module, tokens: Value) -> Value:
    if not isinstance(norm, nn.LayerNorm):
        return tokens
    return graph.op("LayerNormalization", tokens, norm.weight, norm.bias, epsilon=norm.eps)


def _for_each(graph: Graph, token: Tensor, batch: Value) -> Value:
    """[D] -> [B,1,D]"""
    return graph.op("Expand", token, graph.op("Concat", graph.op("Shape", batch, end=1), [1, len(token)], axis=0))
