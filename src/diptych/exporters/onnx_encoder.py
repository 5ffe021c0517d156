"""Embeds images and texts with an ONNX export of Diptych's. Each export has a copy of this program.

It needs numpy, pillow and onnxruntime, and either tokenizers or sentencepiece, but neither Diptych nor torch.
"""

import json
import os
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from diptych.data.media.viewing import as_viewed

FORMAT_VERSION = 2
RULES_FILE = "diptych-onnx.json"
_TEMPLATES_OF_VERSION_1 = ["a photo of a {}.", "an aerial photo of a {}."]


class OnnxEncoder:
    def __init__(self, folder: str | os.PathLike[str], **session_options: Any) -> None:
        """`session_options`, such as `providers`, go to onnxruntime's InferenceSession."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        root = Path(folder)
        rules = json.loads((root / RULES_FILE).read_text(encoding="utf-8"))
        if rules["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{root} is a newer export. Use the onnx_encoder.py that came with it.")
        self.image_rules = rules["image"]
        self.text_rules = rules["text"]
        self.templates = rules.get("templates", _TEMPLATES_OF_VERSION_1)
        self.label_scale = rules["label_scale"]
        if "sess_options" not in session_options:
            session_options["sess_options"] = onnxruntime.SessionOptions()
        if rules.get("int8"):  # Without this, 8-bit products overflow on x86 processors that lack VNNI.
            session_options["sess_options"].add_session_config_entry("session.x64quantprecision", "1")
        self.image_tower = onnxruntime.InferenceSession(str(root / "image.onnx"), **session_options)
        self.text_tower = onnxruntime.InferenceSession(str(root / "text.onnx"), **session_options)
        self.tokenizer: Any
        if self.text_rules["backend"] == "siglip":
            import sentencepiece

            self.tokenizer = sentencepiece.SentencePieceProcessor(model_proto=(root / "spiece.model").read_bytes())
        else:
            import tokenizers

            self.tokenizer = tokenizers.Tokenizer.from_file(str(root / "tokenizer.json"))
            self.tokenizer.encode_special_tokens = True  # A "</s>" in a caption is text, not an end token.

    def embed_images(self, images: Sequence[Image.Image]) -> NDArray[np.float32]:
        """Unit rows, computed as one batch."""
        return self.image_tower.run(None, {"pixels": np.stack([np.asarray(self.fit(image)) for image in images])})[0]

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Unit rows, computed as one batch."""
        rows = [self.tokenize(text) for text in texts]
        fixed_length = self.text_rules["padded_length"]
        length = fixed_length or max(map(len, rows))
        inputs = {"input_ids": np.array([row + [self.text_rules["pad_id"]] * (length - len(row)) for row in rows])}
        if not fixed_length:
            inputs["attention_mask"] = np.array([np.arange(length) < len(row) for row in rows])
        return self.text_tower.run(None, {name: values.astype(np.int64) for name, values in inputs.items()})[0]

    def classify(self, images: Sequence[Image.Image], labels: Sequence[str]) -> NDArray[np.float32]:
        """[images,labels] scores, of which each row sums to 1."""
        names = [label.replace("_", " ") for label in labels]
        prompts = [[template.replace("{}", name) for name in names] for template in self.templates]
        classes = np.mean([self.embed_texts(texts) for texts in prompts], 0)
        logits = self.label_scale * self.embed_images(images) @ classes.T / np.linalg.norm(classes, axis=1)
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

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
