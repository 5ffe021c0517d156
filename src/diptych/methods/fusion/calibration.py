"""What is fitted for a matcher after its steps. A run keeps it for each validation, so that checkpoints have it too."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from diptych.files import read_versioned, write_json
from diptych.methods.fusion.network import FusionNetwork

FORMAT_VERSION = 1

CALIBRATIONS = "calibrations"  # in a run's folder, one for each validation


@dataclass(frozen=True)
class Calibration:
    midpoint: float  # the logit between true and false pairs
    rerank_weight: float | None

    @torch.no_grad()
    def apply(self, network: FusionNetwork) -> None:
        """Ranking leaves the logits' level open. Afterwards 0 separates matches from the rest."""
        network.get_parameter("heads.rank.out.bias").sub_(self.midpoint)
        if self.rerank_weight is not None:
            network.config = network.config.model_copy(update={"rerank_weight": self.rerank_weight})

    def write(self, folder: Path, step: int) -> None:
        write_json(folder / f"{step:08d}.json", {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def nearest(cls, folder: Path, step: int) -> "Calibration | None":
        paths = sorted(folder.glob("[0-9]" * 8 + "*.json"))
        if not paths:
            return None
        stored = read_versioned(min(paths, key=lambda path: abs(int(path.stem) - step)), FORMAT_VERSION)
        return cls(stored["midpoint"], stored["rerank_weight"])
