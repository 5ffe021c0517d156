"""What is trained. Shapes: B images or texts, K IMG tokens, widths E of the encoder and D of the language model."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.methods.ground.decision_head import retrieves_by
from diptych.methods.ground.shape import GroundConfig, HeadConfig, MapperConfig
from diptych.models.config import TransformerConfig, uniform_layers
from diptych.models.context import Memory
from diptych.models.layout import Layout, Tokens
from diptych.models.transfer import to_device_like
from diptych.models.transformer import Transformer

_FIRST_SCALE = 1 / 0.07
_ROUNDING = 1e-6
INTENTS = 3


class Mapper(nn.Module):
    """GILLMapper: learned queries read the encoded IMG tokens."""

    def __init__(self, inputs: int, head: HeadConfig, config: MapperConfig) -> None:
        super().__init__()
        width = config.width
        layers = uniform_layers(config.depth, config.heads, 4 * config.width)
        shape = TransformerConfig(width=width, head_width=width // config.heads, layers=layers, activation="relu")
        self.into = nn.Linear(inputs, width)
        self.out = nn.Linear(width, head.width)
        self.encoder = Transformer(shape)
        self.decoder = Transformer(shape.model_copy(update={"cross_attention": True}))
        self.encoder_norm = nn.LayerNorm(width)
        self.decoder_norm = nn.LayerNorm(width)
        self.queries = nn.Parameter(torch.randn(head.tokens, width))

    def forward(self, states: Tensor, rows: Tensor) -> Tensor:
        """[B,K,D] and the IMG tokens' own rows -> [B,tokens,width]"""
        batch = len(states)
        hidden = self.into(states + rows).flatten(0, 1).float()
        encoded = self.encoder_norm(self.encoder(Tokens(hidden, Layout(batch, len(rows)))).hidden)
        queries = Tokens(self.queries.repeat(batch, 1), Layout(batch, len(self.queries)))
        decoded = self.decoder(queries, memory=Memory(encoded.unflatten(0, (batch, -1)))).hidden
        return self.out(self.decoder_norm(decoded)).unflatten(0, (batch, -1))


class LinearHead(nn.Module):
    """Acts on each token, and keeps the first ones."""

    def __init__(self, inputs: int, head: HeadConfig) -> None:
        super().__init__()
        self.out = nn.Linear(inputs, head.width)
        self.tokens = head.tokens

    def forward(self, states: Tensor, rows: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            return self.out(states[:, : self.tokens])


class Standardiser(nn.Module):
    """Fixed before training. With it, one learning rate suits every encoder and language model."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def fit(self, values: Tensor) -> None:
        deviation = values.std(0, correction=0)
        self.mean.copy_(values.mean(0))
        # A coordinate that is nearly constant here may not be so elsewhere.
        self.deviation.copy_(deviation.clamp(min=max(float(deviation.mean()) / 2, 0.02 * float(values.std()))))

    def forward(self, values: Tensor) -> Tensor:
        return (to_device_like(values, self.mean) - self.mean) / self.deviation


class GroundNetwork(nn.Module):
    row_norms: Tensor  # the mean norms of the frozen input and output token embeddings
    usual_target: Tensor  # [tokens,width] what the generation head adds to
    empty_target: Tensor  # that of an empty text, which guidance leads away from
    decision: Tensor  # [2,D+1] weights and bias, for generating and for retrieving
    intents: Tensor  # the same for what a message to a vision-language model asks for

    def __init__(self, config: GroundConfig) -> None:
        super().__init__()
        self.config = config
        width = config.lm_width
        count = config.img_tokens
        # Attributes name stored weights, so `pictures` and `picture_head` keep their spelling.
        self.pictures = Standardiser(config.picture_width)
        self.states = Standardiser(config.state_width)
        if config.is_sighted:
            self.register_buffer("intents", torch.zeros(INTENTS, config.state_width + 1))
        else:
            self.prefix = nn.Linear(config.picture_width, config.visual_tokens * width)
        self.register_buffer("row_norms", torch.ones(2))
        tables = []
        if count:
            tables = ["inputs"] if config.is_tied or config.is_sighted else ["inputs", "outputs"]
        self.img_rows = nn.ParameterDict({name: nn.Parameter(torch.randn(count, width)) for name in tables})
        if config.retrieval is not None:
            self.picture_head = nn.Linear(config.picture_width, config.retrieval.width)
            self.query_head = _text_head(config, config.retrieval)
            self.log_scale = nn.Parameter(torch.full((1,), math.log(_FIRST_SCALE)))
            self.register_buffer("decision", torch.zeros(2, config.state_width + 1))
        if config.generation is not None:
            self.target_head = _text_head(config, config.generation)
            self.register_buffer("usual_target", torch.zeros(config.generation.tokens, config.generation.width))
            self.register_buffer("empty_target", torch.zeros(config.painter_tokens, config.generation.width))

    def table(self, name: str) -> Tensor:
        """[K,D] the IMG tokens' `inputs` or `outputs`, which are one table if the language model's are."""
        if not self.config.img_tokens:
            return self.row_norms.new_zeros(0, self.config.lm_width)
        return self.img_rows[name if name in self.img_rows else "inputs"]

    def inputs(self, embeddings: Tensor) -> Tensor:
        """[B,E] -> [K + B*visual_tokens, D]: the IMG rows, and then each image's prefix."""
        if self.config.is_sighted:
            return self.table("inputs")
        prefixes = self.prefix(self.pictures(embeddings)).view(-1, self.config.lm_width)
        return torch.cat([self.table("inputs"), prefixes * self.row_size()])

    def image_embeddings(self, embeddings: Tensor) -> Tensor:
        return F.normalize(self.picture_head(self.pictures(embeddings)), dim=1)

    def queries(self, states: Tensor) -> Tensor:
        """[B,K,D] -> [B,width]"""
        return F.normalize(self._through(self.query_head, states)[:, 0], dim=1)

    def conditions(self, states: Tensor) -> Tensor:
        """[B,K,D] -> [B,tokens,width]"""
        return self.usual_target + self._through(self.target_head, states)

    def prefers_retrieval(self, states: Tensor) -> Tensor:
        return retrieves_by(self.decision, self.states(states[:, 0]))

    @torch.no_grad()
    def renormalise(self) -> None:
        for name, rows in self.img_rows.items():
            factors = self.row_norms[int(name == "outputs")] / rows.norm(dim=1, keepdim=True)
            rows.mul_(factors.where((factors - 1).abs() > _ROUNDING, 1.0))  # A step that moved nothing changes nothing.

    def _through(self, head: nn.Module, states: Tensor) -> Tensor:
        rows = F.pad(self.table("inputs"), (0, self.config.state_width - self.config.lm_width))
        return head(self.states(states), rows / self.row_size()).float()

    def row_size(self) -> Tensor:
        """The typical size of a coordinate of a frozen token embedding."""
        return self.row_norms[0] / math.sqrt(self.config.lm_width)


def _text_head(config: GroundConfig, head: HeadConfig) -> Mapper | LinearHead:
    if head.kind == "mapper" and config.mapper is not None:
        return Mapper(config.state_width, head, config.mapper)
    return LinearHead(config.state_width, head)
