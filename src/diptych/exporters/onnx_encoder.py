"""Embeds images and texts with an ONNX export of Diptych's. Each export has a copy of this program.

It needs the packages in the export's requirements.txt, and neither Diptych nor torch.
"""

import json
import os
import string
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from diptych.data.media.viewing import as_viewed

FORMAT_VERSION = 3
RULES_FILE = "diptych-onnx.json"
CLASSES_FILE = "classes.npy"
HEAD_FILE = "classifier.npz"
TEMPLATES_OF_VERSION_1 = ["a photo of a {}.", "an aerial photo of a {}."]


def may_overflow(int8: bool, format_version: int) -> bool:
    """Whether its 8-bit products overflow on x86 processors without VNNI. From version 3 on, the weights cannot."""
    return int8 and format_version < 3


def text_inputs(rows: Sequence[Sequence[int]], pad_id: int, padded_length: int | None) -> dict[str, NDArray[np.int64]]:
    """What `text.onnx` takes. With a `padded_length`, it attends to the padding and has no mask."""
    length = padded_length or max(map(len, rows))
    inputs = {"input_ids": np.array([[*row, *[pad_id] * (length - len(row))] for row in rows], np.int64)}
    if not padded_length:
        inputs["attention_mask"] = np.array([np.arange(length) < len(row) for row in rows], np.int64)
    return inputs


class OnnxEncoder:
    def __init__(self, folder: str | os.PathLike[str], **session_options: Any) -> None:
        """`session_options`, such as `providers`, go to onnxruntime's InferenceSession. A tower opens on first use."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        self.folder = Path(folder).absolute()
        rules = json.loads((self.folder / RULES_FILE).read_text(encoding="utf-8"))
        if rules["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{folder} is a newer export. Use the onnx_encoder.py that came with it.")
        self.towers = rules.get("towers", ["image", "text"])
        self.image_rules = rules["image"]
        self.text_rules = rules["text"]
        self.templates = rules.get("templates", TEMPLATES_OF_VERSION_1)
        self.label_scale = rules["label_scale"]
        self.labels: list[str] = rules.get("labels", [])
        rows = np.load(self.folder / CLASSES_FILE)[: len(self.labels)] if self.labels else []
        self._classes = dict(zip(self.labels, rows, strict=True))
        self._head = dict(np.load(self.folder / HEAD_FILE)) if (self.folder / HEAD_FILE).is_file() else {}
        if self._head:
            self.labels = self._head["labels"].tolist()
        if "sess_options" not in session_options:
            session_options["sess_options"] = onnxruntime.SessionOptions()
        if may_overflow(rules.get("int8", False), rules["format_version"]):
            session_options["sess_options"].add_session_config_entry("session.x64quantprecision", "1")
        self._open_session = partial(onnxruntime.InferenceSession, **session_options)

    @cached_property
    def image_tower(self) -> Any:
        self._require_tower("image")
        return self._open_session(str(self.folder / "image.onnx"))

    @cached_property
    def text_tower(self) -> Any:
        self._require_tower("text")
        return self._open_session(str(self.folder / "text.onnx"))

    @cached_property
    def tokenizer(self) -> Any:
        self._require_tower("text")
        if self.text_rules["backend"] == "siglip":
            import sentencepiece

            return sentencepiece.SentencePieceProcessor(model_proto=(self.folder / "spiece.model").read_bytes())
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.encode_special_tokens = True  # A "</s>" in a caption is text, not an end token.
        return tokenizer

    def embed_images(self, images: Sequence[Image.Image]) -> NDArray[np.float32]:
        """Unit rows, computed as one batch."""
        return self.image_tower.run(None, {"pixels": np.stack([np.asarray(self.fit(image)) for image in images])})[0]

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Unit rows, computed as one batch."""
        rows = [self.tokenize(text) for text in texts]
        inputs = text_inputs(rows, self.text_rules["pad_id"], self.text_rules["padded_length"])
        return self.text_tower.run(None, inputs)[0]

    def classify(self, images: Sequence[Image.Image], labels: Sequence[str] | None = None) -> NDArray[np.float32]:
        """[images,labels] scores from 0 to 1. Without `labels`, the columns are `self.labels`."""
        labels = self.labels if labels is None else labels
        return self._scores(self.embed_images(images), labels)

    def predict(self, images: Sequence[Image.Image]) -> list[list[str]]:
        """For each image, those of `self.labels` that it gets. A classifier gives none to one that is unlike them."""
        embeddings = self.embed_images(images)
        scores = self._scores(embeddings, self.labels)
        is_given = (
            scores >= 0.5
            if self._head.get("is_multi_label")
            else np.eye(len(self.labels), dtype=bool)[scores.argmax(1)]
        )
        if self._head:
            is_given &= (embeddings @ self._head["centres"].T).max(1, keepdims=True) >= self._head["least_likeness"]
        return [
            [self.labels[place] for place in np.argsort(-row) if given[place]]
            for row, given in zip(scores, is_given, strict=True)
        ]

    def _scores(self, embeddings: NDArray[np.float32], labels: Sequence[str]) -> NDArray[np.float32]:
        if not len(labels):
            raise ValueError("Give labels, or an export that was made with --labels.")
        if self._head:
            places = [self.labels.index(label) for label in labels]
            logits = embeddings @ self._head["weight"][places].T + self._head["bias"][places]
        else:
            logits = self.label_scale * embeddings @ self._embed_classes(labels).T
        if self._head.get("is_multi_label"):
            return np.exp(-np.logaddexp(0, -logits))
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    def _embed_classes(self, labels: Sequence[str]) -> NDArray[np.float32]:
        if all(label in self._classes for label in labels):
            return np.stack([self._classes[label] for label in labels])
        names = [label.replace("_", " ") for label in labels]
        prompts = [[template.replace("{}", name) for name in names] for template in self.templates]
        means = np.mean([self.embed_texts(texts) for texts in prompts], 0)
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    def _require_tower(self, tower: str) -> None:
        if tower not in self.towers:
            raise ValueError(f"{self.folder} has no {tower} tower. Export the model without --tower.")

    def fit(self, image: Image.Image) -> Image.Image:
        """The square that the model sees. The graph scales and normalises its pixels."""
        rules = self.image_rules
        size = rules["size"]
        resample = Image.Resampling[rules["resample"].upper()]
        image = as_viewed(image, rules.get("value_range"))
        width, height = image.size
        if rules["fit"] == "squash":
            return image.resize((size, size), resample)
        if rules["fit"] == "pad":
            scale = size / max(width, height)
            image = image.resize((max(1, round(width * scale)), max(1, round(height * scale))), resample)
            canvas = Image.new("RGB", (size, size), "white")
            canvas.paste(image, ((size - image.width) // 2, (size - image.height) // 2))
            return canvas
        short = min(width, height)
        target = round(size / rules["crop_share"])
        image = image.resize((width * target // short, height * target // short), resample)
        left, top = (image.width - size) // 2, (image.height - size) // 2
        return image.crop((left, top, left + size, top + size))

    def tokenize(self, text: str) -> list[int]:
        rules = self.text_rules
        text = text.lower() if rules["lower_case"] else text
        if rules["backend"] == "siglip":
            pieces = self.tokenizer.encode(" ".join(text.translate(str.maketrans("", "", string.punctuation)).split()))
        else:
            pieces = self.tokenizer.encode(text, add_special_tokens=False).ids
        room = rules["max_length"] - len(rules["start_ids"]) - len(rules["end_ids"])
        return [*rules["start_ids"], *pieces[:room], *rules["end_ids"]] or [rules["pad_id"]]
