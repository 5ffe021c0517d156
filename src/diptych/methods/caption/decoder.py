"""The caption decoder. Shapes: B texts of at most L tokens, N tokens in all, T frames, widths E and D."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.losses.tokens import token_losses
from diptych.methods.caption.shape import CaptionerConfig
from diptych.methods.caption.space import FeatureSpace
from diptych.models.context import Cache, Memory
from diptych.models.dropout import dropped
from diptych.models.dual_encoder import Weights
from diptych.models.layout import Layout, Tokens
from diptych.models.linear import NormedLinear
from diptych.models.transfer import to_device
from diptych.models.transformer import Transformer


class CaptionDecoder(nn.Module):
    used_tokens: Tensor  # [languages,V] 1 for those that a language's training texts had
    bags: Tensor | None  # [bank,languages,K] each text's tokens, counted from 1, and then zeros

    def __init__(self, config: CaptionerConfig) -> None:
        super().__init__()
        self.config = config
        self.dropout = 0.0
        width = config.transformer.width
        eps = config.transformer.norm_eps
        self.space = FeatureSpace(config.space)
        self.feature_projector = NormedLinear(config.space.width, width, eps)
        self.concept_projector = NormedLinear(config.space.width, width, eps) if config.nearest_concepts else None
        self.prompts = nn.Parameter(torch.zeros(config.learned_prompts, width)) if config.learned_prompts else None
        self.words = nn.Parameter(torch.zeros(config.vocab_size, width))
        self.positions = nn.Parameter(torch.zeros(config.max_tokens + 1, width))
        self.languages = nn.Parameter(torch.zeros(len(config.languages), width))
        self.input_norm = nn.LayerNorm(width, eps)
        self.transformer = Transformer(config.transformer)
        self.head = NormedLinear(width, width, eps, activation=F.gelu)
        self.word_bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.register_buffer("used_tokens", torch.zeros(len(config.languages), config.vocab_size))
        bags = torch.zeros(config.space.bank_size, len(config.languages), config.bag_size)
        self.register_buffer("bags", bags if config.bag_size else None)

    def forward(
        self, features: Tensor, ids: Tensor, lengths: Tensor, languages: Tensor, smoothing: float = 0.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the logits and the true id of each token and of each text's end: [N], [N,V], [N].

        `features` are [B,T,E]. `ids` [B,L] and `lengths` [B] are on the CPU, and have no boundary tokens.
        """
        device = self.words.device
        boundary = self.config.boundary
        prefix, memory = self.read(to_device(features, device))
        places = torch.arange(ids.shape[1] + 1)
        targets = F.pad(ids, (0, 1)).where(places < lengths[:, None], boundary)[places <= lengths[:, None]]
        targets = to_device(targets, device)
        inputs = F.pad(ids, (1, 0), value=boundary)
        text = self.embed(to_device(inputs, device), to_device(places, device), to_device(languages, device))
        layout = Layout.of_lengths(prefix.shape[1] + 1 + lengths, device)
        packed = layout.unpad(torch.cat([prefix, text], dim=1)[:, : layout.length])
        hidden = self.transformer(Tokens(packed, layout), memory=memory).hidden
        if prefix.shape[1]:
            owners = torch.arange(len(lengths)).repeat_interleave(lengths + 1)
            hidden = hidden.index_select(
                0, to_device(torch.arange(len(owners)) + prefix.shape[1] * (owners + 1), device)
            )
        return *token_losses(self.logits, hidden, targets, smoothing), targets

    def read(self, features: Tensor) -> tuple[Tensor, Memory | None]:
        """[B,T,E] -> the prefix [B,P,D], and the memory."""
        config = self.config
        frames = features.shape[1]
        projected = self._dropped(self.feature_projector(features))
        if config.transformer.cross_attention:
            prefix = [projected[:, :0]]
            memory = [projected]
        else:
            prefix = [projected]
            memory = []
        if self.concept_projector is not None:
            concepts = self.space.nearest_concepts(features, config.nearest_concepts)
            concepts = self._dropped(self.concept_projector(concepts))
            if config.concepts_in != "memory":
                prefix.append(concepts)
            if config.concepts_in != "prefix":
                memory.append(concepts)
        if self.prompts is not None:
            prefix.append(self.prompts.expand(len(features), -1, -1))
        if not memory:
            return torch.cat(prefix, dim=1), None
        tokens = torch.cat(memory, dim=1)
        bias = None
        if frames > 1 and len(memory) > 1:  # Against the concepts, all frames together weigh as one image.
            bias = -math.log(frames) * (torch.arange(tokens.shape[1], device=tokens.device) < frames)
        return torch.cat(prefix, dim=1), Memory(tokens, bias)

    def embed(self, ids: Tensor, positions: Tensor, languages: Tensor) -> Tensor:
        """[B,L], [L] or [1], and [B] -> [B,L,D]"""
        summed = F.embedding(ids, self.words) + F.embedding(positions, self.positions)
        return self._dropped(self.input_norm(summed + F.embedding(languages, self.languages)[:, None]))

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(self.head(hidden), self.words, self.word_bias)

    def set_dropout(self, dropout: float) -> None:
        self.dropout = dropout
        self.transformer.set_dropout(dropout, 0.0, 0)

    def _dropped(self, hidden: Tensor) -> Tensor:
        return dropped(hidden, self.dropout, self.training)


def random_weights(config: CaptionerConfig) -> Weights:
    """BERT's initialisation. Zero queries make cross-attention an even mix until it has learned another."""
    with torch.device("meta"):
        shapes = CaptionDecoder(config)
    weights = {name: torch.zeros(tensor.shape) for name, tensor in shapes.state_dict().items()}
    for name, _ in shapes.named_parameters():
        if name.endswith("norm.weight"):
            weights[name].fill_(1)
        elif not name.endswith(("bias", "cross.query.weight")):
            weights[name].normal_(std=1.0 if name == "prompts" else 0.02)
    return weights


class CachedSteps:
    """The decoder, one token at a time, for `models.decoding`. It writes only tokens that the language has used."""

    def __init__(
        self, decoder: CaptionDecoder, features: Tensor, language: int, prompt: tuple[int, ...], room: int
    ) -> None:
        """`room` is for the tokens that follow, of all beams together."""
        self._decoder = decoder
        device = decoder.words.device
        self._prefix, self._memory = decoder.read(features.to(device))
        self._start = torch.tensor([[decoder.config.boundary, *prompt]], device=device)
        self._language = torch.tensor([language], device=device)
        self._position = len(prompt)
        self._banned = decoder.used_tokens[language].log()
        self._cache = Cache(len(decoder.transformer.blocks), self._prefix.shape[1] + len(prompt) + 1 + room)

    def first(self) -> Tensor:
        places = torch.arange(self._start.shape[1], device=self._start.device)
        text = self._decoder.embed(self._start, places, self._language).expand(len(self._prefix), -1, -1)
        tokens = torch.cat([self._prefix, text], dim=1)
        self._cache.begin(len(tokens), tokens.shape[1], tokens.device)
        return self._decoder.logits(self._run(tokens)[:, -1:]).add_(self._banned)

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        self._position += 1
        self._cache.branch(parents)
        hidden = self._run(self._decoder.embed(tokens, tokens.new_full([1], self._position), self._language))
        return self._decoder.logits(hidden).add_(self._banned)

    def keep(self, sequences: Tensor) -> None:
        self._cache.keep(sequences)
        if self._memory is not None:
            self._memory = Memory(self._memory.tokens[sequences], self._memory.bias)

    def _run(self, tokens: Tensor) -> Tensor:
        flat = Tokens(tokens.flatten(0, 1), Layout(*tokens.shape[:2]))
        return self._decoder.transformer(flat, memory=self._memory, cache=self._cache).hidden.view_as(tokens)
