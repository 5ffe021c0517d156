"""The vision transformer. Shapes: B images of S x S pixels, P patches, K kept patches, width D."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.models.attention import Attention
from diptych.models.config import ImageTowerConfig, LayerConfig, TransformerConfig
from diptych.models.layout import Layout, Tokens
from diptych.models.mlp import Mlp
from diptych.models.tower import Tower
from diptych.models.transfer import to_device


@dataclass(frozen=True)
class ImageInput:
    pixels: Tensor  # [B,S,S,3] from 0 to 255, usually uint8
    kept: Tensor | None = None  # [B,K] the patches that survive masking

    def split(self) -> list["ImageInput"]:
        rows = [slice(row, row + 1) for row in range(len(self.pixels))]
        return [ImageInput(self.pixels[row], None if self.kept is None else self.kept[row]) for row in rows]


class AttentionPooler(nn.Module):
    """SigLIP's head: a learned query reads the tokens, and an MLP refines the result."""

    def __init__(self, config: TransformerConfig, shape: LayerConfig, out_width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(config.width))
        self.attention = Attention(config.width, shape.heads, config.head_width, out_width=out_width)
        self.mlp_norm = nn.LayerNorm(out_width, config.norm_eps)
        self.mlp = Mlp(out_width, shape.mlp_width, config.activation)

    def forward(self, hidden: Tensor, layout: Layout) -> Tensor:
        pooled = self.attention(hidden, layout, self.query.expand(layout.batch, -1)).to(hidden.dtype)  # [B,D]
        return pooled + self.mlp(self.mlp_norm(pooled))


class ImageTower(Tower[ImageInput]):
    config: ImageTowerConfig

    def __init__(self, config: ImageTowerConfig, embed_width: int) -> None:
        super().__init__(config, embed_width, config.pooler_width)
        width = config.transformer.width
        self.patches = nn.Linear(3 * config.patch_size**2, width, bias=config.patch_bias)
        self.class_token = nn.Parameter(torch.zeros(width)) if config.class_token else None
        self.positions = nn.Parameter(torch.zeros(config.grid**2, width)) if config.positions == "learned" else None
        self.pooler = None
        if config.pooling == "attention":
            shape = config.pooler or config.transformer.layers[-1]
            self.pooler = AttentionPooler(config.transformer, shape, config.pooler_width or width)

    def embed(self, inputs: ImageInput) -> Tokens:
        grid = self.config.grid
        side = self.config.patch_size
        device = self.device
        pixels = to_device(inputs.pixels, device)[:, : grid * side, : grid * side]
        batch = len(pixels)
        patches = pixels.reshape(batch, grid, side, grid, 3 * side).transpose(2, 3).reshape(batch * grid**2, -1)
        width = self.config.transformer.width
        positions = sincos_positions(grid, width, device) if self.positions is None else self.positions  # [P,D]
        if inputs.kept is not None:
            # Dropped patches are never converted, normalised or projected.
            kept = to_device(inputs.kept, device)
            patches = patches.index_select(0, (kept + grid**2 * torch.arange(batch, device=device)[:, None]).flatten())
            positions = F.embedding(kept, positions)  # [B,K,D]
        hidden = self.patches(self._normalise(patches)).unflatten(0, (batch, -1)) + positions  # [B,K,D]
        if self.class_token is not None:
            hidden = torch.cat([self.class_token.expand(batch, 1, -1), hidden], dim=1)
        return Tokens(hidden.flatten(0, 1), Layout(batch, hidden.shape[1]))

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        return super().pool(hidden, layout) if self.pooler is None else self.pooler(hidden, layout)

    @property
    def last_matrix(self) -> nn.Linear | None:
        """Of the head. The embedding is linear in its inputs, but for its length."""
        if isinstance(self.projection, nn.Linear):
            return self.projection
        return None if self.pooler is None else self.pooler.mlp.down

    @contextmanager
    def watching_last_matrix(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Collects its inputs, and the embeddings before they are normalised."""
        inputs: list[Tensor] = []
        outputs: list[Tensor] = []
        with ExitStack() as hooks:
            if (layer := self.last_matrix) is not None:
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0].float().cpu()))
                )
            hooks.enter_context(
                self.projection.register_forward_hook(lambda _, __, rows: outputs.append(rows.float().cpu()))
            )
            yield inputs, outputs

    def _normalise(self, patches: Tensor) -> Tensor:
        rules = self.config.preprocess
        dtype = self.patches.weight.dtype
        values = torch.tensor([rules.mean, rules.std], dtype=dtype).repeat(1, self.config.patch_size**2)
        mean, std = to_device(values, patches.device)
        return torch.addcmul(-mean / std, patches.to(dtype), 1 / (255 * std))


def sincos_positions(grid: int, width: int, device: torch.device) -> Tensor:
    """[P,D]: the sine and cosine of the column, then of the row, at D/4 frequencies."""
    frequencies = 10000 ** (-4 * torch.arange(width // 4, device=device) / width)
    places = torch.arange(grid**2, device=device)[:, None]
    across = places % grid * frequencies
    down = places // grid * frequencies
    return torch.cat([across.sin(), across.cos(), down.sin(), down.cos()], dim=1)


def resample_positions(positions: Tensor, grid: int) -> Tensor:
    """Learned positions of a square grid, [P,D], for another grid."""
    old = round(len(positions) ** 0.5)
    if old == grid:
        return positions
    image = positions.T.reshape(1, -1, old, old)
    return F.interpolate(image, (grid, grid), mode="bicubic", align_corners=False).flatten(2)[0].T.contiguous()
