"""What every target gives back, and how it says no."""

from dataclasses import dataclass, field

from diptych.errors import InputError
from diptych.models.encoder import Pretrained


@dataclass(frozen=True)
class Written:
    expected: Pretrained  # the model that the copy has to agree with
    parameters: int
    usage: str  # Markdown, for the copy's README
    notes: list[str] = field(default_factory=list)


def refusal(library: str, reason: str) -> InputError:
    return InputError(f"{library} cannot hold this model: {reason}. Use --to onnx, which takes every model.")
