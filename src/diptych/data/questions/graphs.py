"""Knowledge graphs: a .npz file with `nodes` [K,W] and `adjacency` [K,K]."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from diptych.data.questions.arrays import read_npz
from diptych.errors import InputError
from diptych.files import digest

MOST_NODES = 512


@dataclass(frozen=True)
class Graph:
    nodes: NDArray[np.float32]
    adjacency: NDArray[np.float32]


def read_graph(path: Path) -> Graph:
    arrays = read_npz(path, ("nodes", "adjacency"), path)
    nodes, adjacency = (arrays.get(name, np.zeros(0)).astype(np.float32) for name in ("nodes", "adjacency"))
    if nodes.ndim != 2 or not nodes.size or adjacency.shape != (len(nodes),) * 2 or len(nodes) > MOST_NODES:
        raise InputError(f"{path} needs the arrays nodes [K, width] and adjacency [K, K], with K up to {MOST_NODES}.")
    if not (np.isfinite(nodes).all() and np.isfinite(adjacency).all()):
        raise InputError(f"{path} has values that are not finite.")
    return Graph(nodes, adjacency)


def graph_key(path: Path) -> str:
    graph = read_graph(path)
    return digest(graph.nodes.tobytes(), graph.adjacency.tobytes())
