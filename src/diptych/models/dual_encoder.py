"""An image tower and a text tower that embed into one space."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from diptych.allocator import page_out
from diptych.data.text.templates import SHORT
from diptych.errors import InputError
from diptych.files import digest, digest_pieces
from diptych.models.config import DualEncoderConfig, Loss
from diptych.models.image_tower import ImageTower, resample_positions
from diptych.models.text_tower import TextTower

Weights = dict[str, Tensor]
Model = TypeVar("Model", bound=nn.Module)

# The logit scale and bias that each loss starts from.
STARTING_LOGITS: dict[Loss, tuple[float, float]] = {"softmax": (1 / 0.07, 0.0), "sigmoid": (10.0, -10.0)}
MAX_RESIDENT_BYTES = 1 << 28  # bytes of token embeddings; SigLIP 2 has three times as many
_HASHED_AT_ONCE = 1 << 25


class DualEncoder(nn.Module):
    def __init__(self, config: DualEncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.image = ImageTower(config.image, config.embed_width)
        self.text = TextTower(config.text, config.embed_width)
        # Of shape (1,), because sharding refuses scalar parameters.
        self.log_scale = nn.Parameter(torch.zeros(1))
        self.logit_bias = nn.Parameter(torch.zeros(1))

    def forward(self) -> tuple[Tensor, Tensor]:
        """The scale and bias that turn a cosine into a logit. The towers are called directly."""
        return self.log_scale.exp(), self.logit_bias

    @property
    def label_scale(self) -> float:
        """Turns cosines into calibrated label scores. A training temperature can be far too soft for that."""
        return self.config.label_scale or self.log_scale.exp().item()

    def set_label_scale(self, scale: float) -> None:
        self.config = self.config.model_copy(update={"label_scale": round(scale, 2)})

    @property
    def templates(self) -> list[str]:
        return list(self.config.templates or SHORT)

    def set_templates(self, templates: Sequence[str]) -> None:
        self.config = self.config.model_copy(update={"templates": tuple(templates)})

    def set_labels(self, labels: Sequence[str]) -> None:
        self.config = self.config.model_copy(update={"labels": tuple(labels)})

    def set_int8_blocks(self, blocks: tuple[int, int]) -> None:
        self.config = self.config.model_copy(update={"int8_blocks": blocks})

    @classmethod
    def with_weights(cls, config: DualEncoderConfig, weights: Weights, source: object = "the model") -> "DualEncoder":
        with torch.device("meta"):
            return filled(cls(config), weights, source)

    @classmethod
    def from_scratch(cls, config: DualEncoderConfig) -> "DualEncoder":
        """Initialise as FLIP does: Xavier matrices, zero biases, and a standard deviation of 0.02 for embeddings."""
        with torch.device("meta"):
            shapes = cls(config).state_dict()
        weights = {name: torch.zeros(tensor.shape) for name, tensor in shapes.items()}
        for name, tensor in weights.items():
            if name.endswith(("norm.weight", "attention_scale", "mlp_scale")):
                tensor.fill_(1)
            elif name.endswith(".weight"):
                nn.init.xavier_uniform_(tensor)
            elif name.endswith(("words", "positions", "class_token", "query")):
                tensor.normal_(std=0.02)
        return cls.with_weights(config, weights | logit_weights(*STARTING_LOGITS[config.loss]))

    def reconfigured(self, config: DualEncoderConfig) -> "DualEncoder":
        """The same weights under other rules. A new image size resamples the learned positions."""
        weights = dict(self.state_dict())
        if "image.positions" in weights:
            weights["image.positions"] = resample_positions(weights["image.positions"], config.image.grid)
        return DualEncoder.with_weights(config, weights)


def filled(model: Model, weights: Weights, source: object) -> Model:
    """Wrap existing tensors without copying them. Any missing, extra or misshapen one is an error."""
    expected = model.state_dict()
    problems = [f"'{name}' is missing" for name in expected if name not in weights]
    for name, tensor in weights.items():
        if name not in expected:
            problems.append(f"'{name}' is unknown")
        elif tensor.shape != expected[name].shape:
            problems.append(f"'{name}' has shape {list(tensor.shape)}, not {list(expected[name].shape)}")
    if problems:
        raise InputError(f"The weights of {source} do not fit its config: {'; '.join(problems[:3])}.")
    model.load_state_dict({name: tensor.float().contiguous() for name, tensor in weights.items()}, assign=True)
    return model.eval()


def count_parameters(module: nn.Module) -> int:
    """Counts the model as it is saved, so without adapters and gates."""
    return sum(
        parameter.numel()
        for name, parameter in module.named_parameters()
        if "lora_" not in name and not name.startswith("gates.")
    )


def logit_weights(scale: float, bias: float) -> Weights:
    return {"log_scale": torch.tensor([math.log(scale)]), "logit_bias": torch.tensor([bias])}


def hash_weights(weights: Weights) -> str:
    return combined_hash({name: hash_tensor(tensor) for name, tensor in weights.items()})


def combined_hash(hashes: dict[str, str]) -> str:
    names = sorted(hashes)
    return digest(*names, *(hashes[name] for name in names))


def hash_tensor(tensor: Tensor) -> str:
    flat = tensor.detach().cpu().contiguous().flatten()
    content = flat.numpy().view("B").data
    if (
        flat.nbytes <= MAX_RESIDENT_BYTES
        or flat.data_ptr() != tensor.data_ptr()
        or tensor.untyped_storage().resizable()
    ):
        return digest(content)

    def pieces() -> Iterator[memoryview]:
        """A table that is mapped from its file would otherwise stay in memory for having been hashed."""
        for start in range(0, len(content), _HASHED_AT_ONCE):
            piece = content[start : start + _HASHED_AT_ONCE]
            yield piece
            page_out(flat.data_ptr() + start, len(piece))

    return digest_pieces(len(content), pieces())
