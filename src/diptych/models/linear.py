"""Linear layers: our transformer's, which can carry a LoRA adapter (Hu et al., 2021), and that of a head."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.models import prepacked


class Linear(nn.Linear):
    lora_down: nn.Parameter | None
    lora_up: nn.Parameter | None

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.register_parameter("lora_down", None)
        self.register_parameter("lora_up", None)
        self.lora_scale = 1.0

    def forward(self, input: Tensor, gates: Tensor | None = None) -> Tensor:
        """`gates` scale the inputs. They are applied to the matrix, which is smaller than a batch of tokens."""
        if self.is_prepacked_for(input) and gates is None:
            return prepacked.product(input, self.weight, self.bias)
        if gates is not None:
            return prepacked.linear(input, self.merged_weight() * gates, self.bias)
        output = prepacked.linear(input, self.weight, self.bias)
        if self.lora_down is None or self.lora_up is None:
            return output
        return output + F.linear(F.linear(input, self.lora_down) * self.lora_scale, self.lora_up)

    def is_prepacked_for(self, input: Tensor) -> bool:
        return prepacked.takes(input, self.weight, self.bias) and self.lora_down is None

    def merged_weight(self) -> Tensor:
        if self.lora_down is None or self.lora_up is None:
            return self.weight
        return self.weight + self.lora_scale * self.lora_up @ self.lora_down

    def add_lora(self, rank: int, alpha: float) -> None:
        """The adapter starts as a zero change. It is drawn on the CPU, so that every device gets the same."""
        bound = 1 / math.sqrt(self.in_features)
        self.lora_down = nn.Parameter(torch.empty(rank, self.in_features).uniform_(-bound, bound).to(self.weight))
        self.lora_up = nn.Parameter(self.weight.new_zeros(self.out_features, rank))
        self.lora_scale = alpha / rank

    @torch.no_grad()
    def merge_lora(self) -> None:
        if self.lora_down is not None:
            self.weight.copy_(self.merged_weight())
            self.lora_down = self.lora_up = None


class NormedLinear(nn.Module):
    def __init__(
        self, inputs: int, width: int, eps: float, activation: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, width)
        self.norm = nn.LayerNorm(width, eps)
        self.activation = activation

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.linear(inputs)
        if self.activation:
            hidden = self.activation(hidden)
        return self.norm(hidden.to(inputs.dtype))


def linear_layers(module: nn.Module) -> list[Linear]:
    return [layer for layer in module.modules() if isinstance(layer, Linear)]
