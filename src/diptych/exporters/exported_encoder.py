"""An ONNX export as a model: the object that `diptych.load` returns for one. Imports no torch.

It reads the export's graphs and rules, and never runs the folder's `onnx_encoder.py`.
"""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from diptych.data.media.images import ImageLike
from diptych.data.text.tokenizer import Tokenizer
from diptych.errors import InputError
from diptych.exporters.config import Tower
from diptych.exporters.onnx_encoder import may_overflow, text_inputs
from diptych.exporters.onnx_folder import ExportRules, export_fingerprint, read_classes
from diptych.exporters.onnx_sessions import import_onnxruntime, open_session
from diptych.metrics.ranks import Embeddings
from diptych.models.base_encoder import BaseEncoder, batches_by_tokens
from diptych.models.class_head import ClassHead
from diptych.models.folder_kinds import ONNX_EXPORT
from diptych.models.hubs import HubCorrection


class ExportedEncoder(BaseEncoder):
    """Runs the towers in ONNX Runtime. `embed_images`, `embed_texts`, `classify`, `predict` and `labels` are public."""

    KIND = ONNX_EXPORT

    def __init__(
        self,
        folder: str | os.PathLike[str],
        device: str | None = None,
        precision: str | None = None,
        workers: int | None = None,
    ) -> None:
        super().__init__(workers)
        self.folder = Path(os.path.abspath(Path(folder).expanduser()))
        self.origin = os.fspath(self.folder)
        self.rules = ExportRules.read(self.folder)
        self.head = ClassHead.read(self.folder, self.width)
        self.hubs = HubCorrection.read(self.folder, self.width)
        self.labels = list(self.head.labels if self.head else self.rules.labels)
        self.precision = "int8" if self.rules.int8 else "fp32"
        if device not in (None, "auto", "cpu"):
            raise InputError(
                f"{folder} is an ONNX export, which runs on the CPU. For --device {device}, give the model that it "
                "was exported from."
            )
        if precision not in (None, "auto", self.precision):
            raise InputError(
                f"{folder} is an ONNX export in {self.precision}, and cannot follow --precision {precision}. "
                "Leave that out, or give the model that it was exported from."
            )
        import_onnxruntime()
        self._classes = read_classes(self.folder, self.rules)
        self._sessions: dict[Tower, Any] = {}
        self._opening = threading.Lock()

    @property
    def width(self) -> int:
        return self.rules.embed_width

    @property
    def templates(self) -> list[str]:
        return list(self.rules.templates)

    @property
    def label_scale(self) -> float:
        return self.rules.label_scale

    @property
    def most_tokens(self) -> int:
        return self.rules.text.room

    @cached_property
    def fingerprint(self) -> str:
        return export_fingerprint(self.folder, self.rules)

    @cached_property
    def tokenizer(self) -> Tokenizer:  # type: ignore[override]
        self.require_tower("text")
        return Tokenizer.load(self.folder, self.rules.text)

    def require_tower(self, tower: Tower) -> None:
        if tower in self.rules.towers:
            return
        advice = "Export the model without --tower."
        if tower == "text" and self.labels:
            advice += " This export classifies only with its own labels and templates."
        raise InputError(f"The export {self.folder.name} has no {tower} tower, so it cannot embed {tower}s. {advice}")

    def session(self, tower: Tower) -> Any:
        """Opened at its first use, since a search needs one tower and loading is most of its time."""
        self.require_tower(tower)
        with self._opening:
            if tower not in self._sessions:
                overflows = may_overflow(self.rules.int8, self.rules.format_version)
                self._sessions[tower] = open_session(self.folder / f"{tower}.onnx", overflows)
            return self._sessions[tower]

    def open_ahead(self, tower: Tower) -> None:
        """In a background thread. ONNX Runtime releases the interpreter lock while it reads a graph."""

        def try_opening() -> None:
            with suppress(InputError, MemoryError):  # The tower's first use raises it again.
                self.session(tower)

        threading.Thread(target=try_opening, name="diptych-opening").start()

    def stored_classes(self, labels: Sequence[str], templates: Sequence[str]) -> Embeddings | None:
        if list(templates) != self.templates or any(label not in self._classes for label in labels):
            return None
        return np.stack([self._classes[label] for label in labels])

    def _embed_images(self, items: Sequence[ImageLike]) -> Embeddings:
        session = self.session("image")

        def fetch(batch: slice) -> dict[str, Any]:
            return {"pixels": self._stack_pixels(items[batch], self.rules.image.pixels)}

        batches = batches_by_tokens([self.rules.image_tokens] * len(items), "cpu")
        return self._embed_batches(batches, fetch, lambda inputs: session.run(None, inputs)[0], "images")

    def _embed_token_ids(self, ids: Sequence[tuple[int, ...]]) -> Embeddings:
        session = self.session("text")
        padded_length = self.rules.padded_length

        def fetch(batch: slice) -> dict[str, Any]:
            return text_inputs(ids[batch], self.rules.text.pad_id, padded_length)

        batches = batches_by_tokens([padded_length or len(row) for row in ids], "cpu")
        return self._embed_batches(batches, fetch, lambda inputs: session.run(None, inputs)[0], "texts")
