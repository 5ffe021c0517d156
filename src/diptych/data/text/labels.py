"""The forms in which a command takes class names."""

import csv
from collections.abc import Sequence
from pathlib import Path

from diptych.data.text.files import Decoding, read_lines


def label_names(labels: str | Sequence[str], decoding: Decoding | None = None) -> list[str]:
    """From a list, names separated by commas, or a .txt file with one on each line."""
    if not isinstance(labels, str):
        return list(labels)
    if labels.lower().endswith(".txt") and "," not in labels:
        return read_lines(Path(labels), decoding)
    cells = next(csv.reader([" ".join(labels.split())], skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]
