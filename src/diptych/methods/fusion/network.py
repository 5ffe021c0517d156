"""The fusion model. Shapes: B sequences, W words, R regions, K nodes, N tokens in all, widths F and D."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.data.questions.graphs import MOST_NODES, Graph
from diptych.methods.fusion.evidence import AnswerEvidence, PairEvidence, TextEvidence
from diptych.methods.fusion.sequences import Packed
from diptych.methods.fusion.shape import KNOWLEDGE, REFERENCES, REGION, TYPES, FusionConfig, Head
from diptych.models.dropout import dropped
from diptych.models.dual_encoder import Weights
from diptych.models.layout import Layout, Tokens, rounded_rows
from diptych.models.linear import NormedLinear
from diptych.models.transfer import to_device, to_device_like
from diptych.models.transformer import Transformer

Shifts = tuple[Tensor | None, Tensor | None]  # added to the word embeddings [W,D] and to the features [R,F]
_GRAPH_DROPOUT = 0.5
_FITS_AT_FIRST = 0.2  # Three numbers have to be heard beside a whole vector.
_GEOMETRY_AT_FIRST = 0.25  # beside a feature, so that where a region is does not drown what it shows


class RegionEmbedding(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, inputs: int, width: int, eps: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("deviation", torch.ones(inputs))
        self.mask = nn.Parameter(torch.zeros(inputs))
        self.features = NormedLinear(inputs, width, eps)
        self.geometry = NormedLinear(7, width, eps)
        self.norm = nn.LayerNorm(width, eps)

    def standardised(self, features: Tensor) -> Tensor:
        return (to_device_like(features, self.mean) - self.mean) / self.deviation

    def projected(self, standardised: Tensor) -> Tensor:
        spare = rounded_rows(standardised) - len(standardised)
        return self.features(F.pad(standardised, (0, 0, 0, spare)))[: len(standardised)]

    def forward(self, packed: Packed, shift: Tensor | None, added: Tensor) -> Tensor:
        device = self.mask.device
        features = torch.where(
            to_device(packed.is_masked, device)[:, None], self.mask, self.standardised(packed.features)
        )
        with torch.autocast(device.type, enabled=False):
            geometry = self.geometry(to_device_like(packed.geometry, self.mask))
        return self.norm(self.projected(features if shift is None else features + shift) + geometry + added)


class GraphEmbedding(nn.Module):
    """ViLaKC's three graph convolutions."""

    def __init__(self, inputs: int, width: int, eps: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(size, width, bias=False) for size in (inputs, width, width))
        self.positions = nn.Parameter(torch.zeros(MOST_NODES, width))
        self.norm = nn.LayerNorm(width, eps)
        self.dropout = 0.0

    def forward(self, graphs: list[Graph], added: Tensor) -> Tensor:
        device = self.positions.device
        sizes = [len(graph.nodes) for graph in graphs]
        layout = Layout.of_lengths(torch.tensor(sizes), device)
        adjacency = torch.zeros(len(graphs), layout.length, layout.length)
        for padded, graph, size in zip(adjacency, graphs, sizes, strict=True):
            padded[:size, :size] = torch.from_numpy(graph.adjacency)
        hidden = to_device_like(torch.cat([torch.from_numpy(graph.nodes) for graph in graphs]), self.positions)  # [K,F]
        adjacency = to_device_like(adjacency, self.positions)
        for number, layer in enumerate(self.layers):
            hidden = dropped(hidden.relu() if number == 1 else hidden, self.dropout, self.training and number > 0)
            hidden = layout.unpad(adjacency @ layout.pad(layer(hidden)))
        return self.norm(hidden + layout.unpad(self.positions[: layout.length].expand(len(graphs), -1, -1)) + added)


class HeadLayers(nn.Module):
    """A head without `out` is tied to a matrix of the embeddings."""

    def __init__(self, hidden: NormedLinear | None, width: int, outputs: int, is_tied: bool = False) -> None:
        super().__init__()
        self.hidden = hidden
        self.out = None if is_tied else nn.Linear(width, outputs)
        self.bias = nn.Parameter(torch.zeros(outputs)) if is_tied else None

    def forward(self, inputs: Tensor, tied: Tensor | None = None) -> Tensor:
        hidden = inputs if self.hidden is None else self.hidden(inputs)
        return F.linear(hidden, tied, self.bias) if self.out is None and tied is not None else self.out(hidden)  # type: ignore[misc]


class FusionNetwork(nn.Module):
    def __init__(self, config: FusionConfig) -> None:
        super().__init__()
        self.config = config
        self.dropout = 0.0
        self.places = {name: place for place, name in enumerate(config.answers)}
        width = config.transformer.width
        eps = config.transformer.norm_eps
        self.words = nn.Parameter(torch.zeros(config.words.size, width))
        self.positions = nn.Parameter(torch.zeros(config.words.positions, width))
        self.types = nn.Parameter(torch.zeros(len(TYPES), width))
        self.input_norm = nn.LayerNorm(width, config.words.norm_eps)
        self.regions = RegionEmbedding(config.regions.width, width, config.words.norm_eps)
        self.graphs = GraphEmbedding(config.node_width, width, eps) if config.node_width else None
        self.transformer = Transformer(config.transformer)
        self.pooler = nn.Linear(width, width)
        answers = config.has_evidence and not config.compares_texts
        self.answer_evidence = AnswerEvidence(len(config.answers), config.regions.width, width) if answers else None
        self.text_evidence = TextEvidence(config.regions.width, width) if config.compares_texts else None
        pairs = config.has_evidence and config.task == "match"
        self.pair_evidence = PairEvidence(config.regions.width) if pairs else None
        self.heads = nn.ModuleDict({name: _head(name, config) for name in config.heads})

    def forward(self, packed: Packed, pooled_only: bool = False, shifts: Shifts = (None, None)) -> Tensor:
        """Every token's output [N,D], or with `pooled_only` one for each sequence [B,D]."""
        device = self.words.device
        ids, types, positions = to_device(packed.words, device)
        words = F.embedding(ids, self.words) + F.embedding(positions, self.positions) + F.embedding(types, self.types)
        parts = [self.input_norm(words if shifts[0] is None else words + shifts[0])]
        if len(packed.features):
            parts.append(self.regions(packed, shifts[1], self.types[REGION] + self._references(packed.references)))
        if packed.graphs and self.graphs is not None:
            parts.append(self.graphs(packed.graphs, self.types[KNOWLEDGE]))
        hidden = dropped(torch.cat(parts).index_select(0, to_device(packed.order, device)), self.dropout, self.training)
        tokens = Tokens(hidden, Layout.of_lengths(packed.lengths, device))
        if pooled_only and self.config.pooling == "first":
            return self.transformer(tokens, only="first").hidden
        hidden = self.transformer(tokens).hidden
        return self.pooled(hidden, packed) if pooled_only else hidden

    def pooled(self, hidden: Tensor, packed: Packed) -> Tensor:
        """[N,D] -> [B,D]"""
        layout = Layout.of_lengths(packed.lengths, hidden.device)
        if self.config.pooling == "first":
            return layout.pick(hidden, "first")
        words = to_device(torch.from_numpy(packed.sizes[:, :1]), hidden.device)
        is_word = torch.arange(layout.length, device=hidden.device) < words  # [B,L]
        return (layout.pad(hidden) * is_word[:, :, None]).sum(1) / words

    def head(self, name: Head, hidden: Tensor, packed: Packed | None = None) -> Tensor:
        """[n,D] -> [n,outputs]. A head for whole sequences takes them pooled, and any evidence from `packed`."""
        if name in ("words", "features", "classes", "nodes"):
            tied = {"words": self.words, "features": self.regions.features.linear.weight.T}.get(name)
            spare = rounded_rows(hidden) - len(hidden)
            return self.heads[name](F.pad(hidden, (0, 0, 0, spare)), tied)[: len(hidden)].to(self.words.dtype)
        # These are small, and scores that are ranked need every bit.
        with torch.autocast(hidden.device.type, enabled=False):
            hidden = hidden.to(self.words.dtype)
            packed = packed if self.config.has_evidence else None
            if packed is not None:
                features = to_device_like(packed.features, hidden)
            if self.text_evidence is not None and packed is not None:
                hidden = hidden + self.text_evidence(features, self.regions.standardised(features), packed)
            pooled = self.pooler(hidden).tanh()
            outputs = self.heads[name](dropped(pooled, self.dropout, self.training and name == "label"))
            if self.pair_evidence is not None and packed is not None:
                outputs = outputs + self.pair_evidence(features, packed)
            if self.answer_evidence is not None and packed is not None:
                outputs = outputs + self.answer_evidence(pooled, features - self.regions.mean, packed)
            return outputs

    def set_dropout(self, dropout: float) -> None:
        self.dropout = dropout
        self.transformer.set_dropout(dropout, 0.0, 0)
        if self.graphs is not None:
            self.graphs.dropout = _GRAPH_DROPOUT if dropout > 0 else 0.0

    def _references(self, references: Tensor) -> Tensor | float:
        """A given box has the embedding of the token that points at it."""
        words = self.config.words
        if words.first_reference + REFERENCES > words.size or int(references.max()) < 0:
            return 0.0
        references = to_device(references, self.words.device)
        tokens = words.first_reference + references.clamp(0, REFERENCES - 1)
        return F.embedding(tokens, self.words) * (references >= 0)[:, None]


def _head(name: Head, config: FusionConfig) -> HeadLayers:
    width = config.transformer.width
    eps = config.transformer.norm_eps
    by_token = {
        "words": config.words.size,
        "features": config.regions.width,
        "classes": config.regions.classes,
        "nodes": config.node_width,
    }
    if name in by_token:
        hidden = NormedLinear(width, width, config.words.norm_eps if name == "words" else eps, F.gelu)
        return HeadLayers(hidden, width, by_token[name], is_tied=name in ("words", "features"))
    outputs = {"match": 2, "rank": 1, "choice": 2}.get(name, len(config.answers))
    if name in ("answer", "choice"):
        return HeadLayers(
            NormedLinear(width, 2 * width, eps, F.gelu if name == "answer" else F.relu), 2 * width, outputs
        )
    return HeadLayers(None, width, outputs)


def random_weights(config: FusionConfig) -> Weights:
    """BERT's initialisation at its width. A narrower model needs larger weights, or attention would pass nothing on."""
    with torch.device("meta"):
        shapes = FusionNetwork(config).state_dict()
    weights = {name: torch.zeros(tensor.shape) for name, tensor in shapes.items()}
    for name, tensor in weights.items():
        if name.endswith(("norm.weight", "deviation")):
            tensor.fill_(1)
        elif not name.endswith(("bias", "mean")):
            tensor.normal_(std=0.02 * (768 / config.transformer.width) ** 0.5 if name.endswith("weight") else 0.02)
    weights["regions.geometry.norm.weight"] *= _GEOMETRY_AT_FIRST
    if "text_evidence.fits.weight" in weights:
        weights["text_evidence.fits.weight"].normal_(std=_FITS_AT_FIRST)
    return weights
