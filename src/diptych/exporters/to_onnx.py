"""A graph for each tower, with the rules for images and text and a small program that applies them."""

import inspect
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from diptych import console
from diptych.data.media import viewing
from diptych.engine.frozen_encoder import fingerprint_of
from diptych.errors import require_extra
from diptych.exporters import onnx_encoder
from diptych.exporters.config import TOWERS, Tower
from diptych.exporters.onnx_encoder import CLASSES_FILE, FORMAT_VERSION, RULES_FILE, OnnxEncoder
from diptych.exporters.onnx_sessions import PROVIDERS, import_onnxruntime
from diptych.exporters.target import Written
from diptych.exporters.tokenizer_files import write_tokenizer
from diptych.files import write_json
from diptych.models.config import DualEncoderConfig
from diptych.models.dual_encoder import count_parameters
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.labelling import embed_classes
from diptych.models.readability import unreadable_text_warnings
from diptych.models.runtime import choose_runtime
from diptych.models.tagging import NOUNS

_PROGRAM = "onnx_encoder.py"
_REQUIREMENTS = ["numpy>=2.0", "onnxruntime>=1.20", "pillow>=11.3"]
_TOKENIZER_REQUIREMENTS = {"siglip": "sentencepiece>=0.2", "tokenizers": "tokenizers>=0.22"}
_USAGE = """Install what it needs with `pip install -r requirements.txt`.

```python
from PIL import Image
from onnx_encoder import OnnxEncoder  # the file in this folder

model = OnnxEncoder(FOLDER)
{examples}
```

|Graph|Takes|
|-|-|
{graphs}

A graph gives `embeddings`: float32 unit rows, [batch, {width}]. `{rules}` has the rules for images and text.
"""


def require_onnx() -> None:
    import_onnxruntime()
    require_extra("onnx_ir", "onnx")


@torch.no_grad()
def write_onnx(
    parts: Pretrained, folder: Path, int8: bool = False, towers: Sequence[Tower] = TOWERS, labels: Sequence[str] = ()
) -> Written:
    from diptych.exporters.onnx_graph import Graph
    from diptych.exporters.onnx_towers import build_image_tower, build_text_tower

    model = parts.model
    config = model.config
    text = config.text
    encoder = Encoder(parts, choose_runtime("cpu", "fp32"), workers=0)
    requirements = list(_REQUIREMENTS)
    if "image" in towers:
        graph = Graph(int8)
        graph.save(folder / "image.onnx", build_image_tower(graph, model.image), config.embed_width)
    if "text" in towers:
        graph = Graph(int8)
        graph.save(folder / "text.onnx", build_text_tower(graph, model.text), config.embed_width)
        write_tokenizer(folder, parts.tokenizer, masks_padding=not text.attends_to_padding)
        requirements.append(_TOKENIZER_REQUIREMENTS[parts.tokenizer.rules.backend])
    if labels:
        _write_classes(folder, encoder, labels)
    parts.write_fitted(folder)
    rules = {
        "format_version": FORMAT_VERSION,
        "int8": int8,
        "towers": list(towers),
        "fingerprint": fingerprint_of(encoder),
        "embed_width": config.embed_width,
        "logit_scale": model.log_scale.exp().item(),
        "logit_bias": model.logit_bias.item(),
        "label_scale": model.label_scale,
        "templates": model.templates,
        "labels": list(labels),
        "nouns": NOUNS if labels else [],
        "image": config.image.preprocess.model_dump(mode="json", exclude={"mean", "std"}),
        "image_tokens": config.image.tokens,
        "text": parts.tokenizer.rules.model_dump(mode="json")
        | {"padded_length": text.positions if text.attends_to_padding else None},
    }
    write_json(folder / RULES_FILE, rules)
    (folder / _PROGRAM).write_text(_program(), encoding="utf-8")
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements), encoding="utf-8")
    left_out = sum(count_parameters(getattr(model, tower)) for tower in TOWERS if tower not in towers)
    return Written(parts, count_parameters(model) - left_out, _usage(config, towers, bool(labels), bool(parts.head)))


def _write_classes(folder: Path, encoder: Encoder, labels: Sequence[str]) -> None:
    """With the nouns that multi-label scores are relative to, so that those need no text tower either."""
    for note in unreadable_text_warnings(encoder, labels, "the labels"):
        console.warn(note)
    np.save(folder / CLASSES_FILE, embed_classes(encoder.embed_texts, [*labels, *NOUNS], encoder.templates))


def _usage(config: DualEncoderConfig, towers: Sequence[Tower], has_labels: bool, has_head: bool) -> str:
    images = '[Image.open("photo.jpg")]'
    calls = {"image": f"model.embed_images({images})", "text": 'model.embed_texts(["a dog"])'}
    if len(towers) == 1:
        examples = [f"print({calls[towers[0]]})"]
    else:
        examples = [
            f"print({calls['image']} @ {calls['text']}.T)",
            f'print(model.classify({images}, ["cat", "dog"]))  # with the model\'s own templates',
        ]
    if has_labels:
        examples.append(f"print(model.labels, model.classify({images}))  # with the stored classes")
    if has_head:
        examples = [f"print(model.predict({images}))", f"print(model.labels, model.classify({images}))"]
    size = config.image.preprocess.size
    text = config.text
    inputs = {
        "image": f"`pixels`: uint8 RGB, [batch, {size}, {size}, 3], not normalised",
        "text": "`input_ids` and `attention_mask`: int64, [batch, length], padded on the right",
    }
    if text.attends_to_padding:
        inputs["text"] = f"`input_ids`: int64, [batch, {text.positions}], padded on the right with {text.rules.pad_id}"
    graphs = "\n".join(f"|`{tower}.onnx`|{inputs[tower]}|" for tower in towers)
    return _USAGE.format(examples="\n".join(examples), graphs=graphs, width=config.embed_width, rules=RULES_FILE)


def _program() -> str:
    """In one file: the module that the encoder imports stands in place of that import."""
    program = inspect.getsource(onnx_encoder)
    return program.replace(f"from {viewing.__name__} import as_viewed\n", inspect.getsource(viewing) + "\n")


def read_onnx(folder: Path) -> OnnxEncoder:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # By itself it ignores a container's or the user's limit.
    return OnnxEncoder(folder, sess_options=options, providers=PROVIDERS)
