"""`models/merging.py` as ONNX operators. Shapes: B sequences of length L, K after merging, A even and O odd places."""

import torch

from diptych.exporters.onnx_graph import Graph, Value
from diptych.models.merging import forbidden_merges


def merge_tokens(
    graph: Graph, hidden: Value, sizes: Value | None, keys: Value, length: int, count: int
) -> tuple[Value, Value]:
    """[B,L,D] and its sizes, [B,1,L] -> [B,K,D] and [B,1,K]"""
    op = graph.op
    norms = op("ReduceL2", hidden, [2])  # [B,L,1]
    places = op("Unsqueeze", _new_places(graph, keys, norms, length, count), [1])
    members = graph.cast(op("Equal", places, torch.arange(length - count)[:, None]), "FLOAT")  # [B,K,L]
    if sizes is not None:
        members = op("Mul", members, sizes)
    merged_sizes = op("ReduceSum", members, [2])  # [B,K,1]
    mean_norms = op("Div", op("MatMul", members, norms), merged_sizes)
    merged = op("Mul", _unit(graph, op("MatMul", members, hidden)), mean_norms)
    return merged, op("Transpose", merged_sizes, perm=[0, 2, 1])


def _new_places(graph: Graph, keys: Value, norms: Value, length: int, count: int) -> Value:
    op = graph.op

    def even_by_odd(values: Value) -> Value:
        even, odd = (op("Slice", values, [first], [length], [1], [2]) for first in (0, 1))
        return op("MatMul", even, op("Transpose", odd, perm=[0, 2, 1]))  # [B,A,O]

    costs = op("Mul", op("Sub", 1.0, even_by_odd(_unit(graph, keys))), even_by_odd(norms))
    costs = op("Add", costs, forbidden_merges(length))
    sources = graph.smallest(op("ReduceMin", costs, [2], keepdims=0), count)
    partners = op("GatherElements", op("ArgMin", costs, axis=2, keepdims=0), sources, axis=1)
    own = op("Expand", torch.arange(length), op("Shape", keys, end=2))
    targets = op("ScatterElements", own, op("Mul", sources, 2), op("Add", op("Mul", partners, 2), 1), axis=1)
    survivors = op("CumSum", graph.cast(op("Equal", targets, own), "INT64"), 1)
    return op("GatherElements", op("Sub", survivors, 1), targets, axis=1)


def _unit(graph: Graph, values: Value) -> Value:
    return graph.op("Div", values, graph.op("Max", graph.op("ReduceL2", values, [2]), 1e-12))
