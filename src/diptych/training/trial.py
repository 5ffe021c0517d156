"""What a method's checks.py gives `diptych doctor`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TrialInputs:
    """All made up, and tiny."""

    pairs: Path  # a table of images and captions
    questions: Path
    labels: Path
    encoder: Path  # a trained dual encoder
    language_model: Path
    vlm: Path


@dataclass(frozen=True)
class Trial:
    """A run of a few steps, from its data to its report."""

    variant: str
    options: Mapping[str, Any]
    is_comparable: bool = True  # False if it draws on the device, or makes choices that rounding can turn
