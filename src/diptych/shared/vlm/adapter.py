"""LoRA (Hu et al., 2021) on the language model, in PEFT's files. Shapes: I inputs, O outputs, rank R."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.errors import InputError
from diptych.files import read_json, write_json
from diptych.models.dual_encoder import Weights, hash_weights
from diptych.models.folder import read_weights, write_weights
from diptych.models.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from diptych.shared.vlm.backbone import Backbone

_PREFIX = "base_model.model."  # of a weight's name in PEFT
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


class LoraLinear(nn.Module):
    """The update is not scaled: PEFT's alpha equals the rank."""

    def __init__(self, base: nn.Linear, rank: int, dropout: float) -> None:
        super().__init__()
        self.base_layer = base
        bound = 1 / math.sqrt(base.in_features)
        device = base.weight.device
        # Drawn on the CPU, so that every device starts alike.
        self.down = nn.Parameter(torch.empty(rank, base.in_features).uniform_(-bound, bound).to(device))
        self.up = nn.Parameter(torch.zeros(base.out_features, rank, device=device))
        self._dropout = dropout

    @property
    def weight(self) -> Tensor:
        """Some families ask it for their dtype."""
        return self.base_layer.weight

    def forward(self, tokens: Tensor) -> Tensor:
        low = F.linear(F.dropout(tokens, self._dropout, self.training), self.down)
        outputs = self.base_layer(tokens)
        return torch.addmm(outputs.flatten(0, -2), low.flatten(0, -2), self.up.T).view(outputs.shape)


@dataclass(frozen=True)
class Adapter:
    lora: dict[str, tuple[Tensor, Tensor]]  # [R,I] and [O,R], by the layer's name
    connector: Weights  # by their names in the whole model; empty if it is the base's own

    @classmethod
    def of(cls, backbone: Backbone, with_connector: bool) -> "Adapter":
        lora = {name: (layer.down.detach(), layer.up.detach()) for name, layer in _lora_layers(backbone)}
        if not with_connector:
            return cls(lora, {})
        connector = backbone.model.get_submodule(backbone.connector_name)
        return cls(lora, connector.state_dict(prefix=f"{backbone.connector_name}."))

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        config = read_json(folder / ADAPTER_CONFIG)
        stored = {name.removeprefix(_PREFIX): weight for name, weight in read_weights(folder / ADAPTER_WEIGHTS).items()}
        layers = [name.removesuffix(_DOWN) for name in stored if name.endswith(_DOWN)]
        if (
            not layers
            or any(name + _UP not in stored for name in layers)
            or config.get("lora_alpha") != config.get("r")
        ):
            raise InputError(f"The adapter in {folder} is damaged, or is not the one that Diptych wrote.")
        return cls({name: (stored.pop(name + _DOWN), stored.pop(name + _UP)) for name in layers}, stored)

    def at_checkpoint(self, trained: Mapping[str, Tensor]) -> "Adapter":
        """With the weights that a run has trained, by their names in its model."""
        lora = {name: (trained[f"{name}.down"], trained[f"{name}.up"]) for name in self.lora}
        return Adapter(lora, {name: trained.get(name, weight) for name, weight in self.connector.items()})

    @property
    def rank(self) -> int:
        return len(next(iter(self.lora.values()))[0])

    @property
    def weights(self) -> Weights:
        downs = {name + _DOWN: down for name, (down, _) in self.lora.items()}
        return downs | {name + _UP: up for name, (_, up) in self.lora.items()} | self.connector

    def write(self, folder: Path, base: str | None, connector_name: str | None) -> None:
        """`base` is a hub name with its revision."""
        repository, _, revision = (base or "").partition("@")
        config = {
            "peft_type": "LORA",
            "base_model_name_or_path": repository or None,
            "revision": revision or None,
            "r": self.rank,
            "lora_alpha": self.rank,
            "target_modules": list(self.lora),
            "modules_to_save": [connector_name] if self.connector else None,
            "inference_mode": True,
        }
        write_json(folder / ADAPTER_CONFIG, config)
        write_weights(folder / ADAPTER_WEIGHTS, {_PREFIX + name: weight for name, weight in self.weights.items()})

    @torch.no_grad()
    def merge_into(self, backbone: Backbone) -> None:
        for name, (down, up) in self.lora.items():
            weight = _weight(backbone, f"{name}.weight", (len(up), down.shape[1]))
            weight.copy_(weight.float() + (up @ down).to(weight.device))
        self._load_connector(backbone)

    @torch.no_grad()
    def load_into(self, backbone: Backbone) -> None:
        """After `add_lora`, to be trained further."""
        for name, (down, up) in self.lora.items():
            _weight(backbone, f"{name}.down", down.shape).copy_(down)
            _weight(backbone, f"{name}.up", up.shape).copy_(up)
        self._load_connector(backbone)

    def _load_connector(self, backbone: Backbone) -> None:
        for name, weight in self.connector.items():
            _weight(backbone, name, weight.shape).copy_(weight)
        backbone.changes = hash_weights(self.connector) if self.connector else ""


def add_lora(backbone: Backbone, rank: int, dropout: float) -> None:
    """To every matrix in the language model's blocks."""
    blocks = blocks_of(backbone.decoder)
    for name, layer in list(blocks.named_modules()):
        # A router's weight is read without calling its layer.
        if type(layer) is nn.Linear and not name.endswith(("router", ".gate")):
            blocks.set_submodule(name, LoraLinear(layer, rank, dropout))


def blocks_of(decoder: nn.Module) -> nn.ModuleList:
    return max((child for child in decoder.modules() if isinstance(child, nn.ModuleList)), key=_size)


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.parameters())


def _lora_layers(backbone: Backbone) -> Iterator[tuple[str, LoraLinear]]:
    return ((name, layer) for name, layer in backbone.model.named_modules() if isinstance(layer, LoraLinear))


def _weight(backbone: Backbone, name: str, shape: tuple[int, ...]) -> Tensor:
    owner, _, attribute = name.rpartition(".")
    try:
        weight = getattr(backbone.model.get_submodule(owner), attribute)
    except AttributeError:
        weight = None
    if weight is None or weight.shape != shape:
        raise InputError(f"The adapter was not made for {backbone.name}, whose '{name}' is missing or of another size.")
    return weight
