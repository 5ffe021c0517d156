"""A graph for each tower, with the rules for images and text and a small program that applies them."""

import inspect
import os
from pathlib import Path

import torch

from diptych.data.media import viewing
from diptych.errors import require_extra
from diptych.exporters import onnx_encoder
from diptych.exporters.onnx_encoder import FORMAT_VERSION, RULES_FILE, OnnxEncoder
from diptych.exporters.target import Written
from diptych.exporters.tokenizer_files import write_tokenizer
from diptych.files import write_json
from diptych.models.dual_encoder import count_parameters
from diptych.models.encoder import Pretrained

_PROGRAM = "onnx_encoder.py"
_USAGE = """```python
from PIL import Image
from onnx_encoder import OnnxEncoder  # the file in this folder

model = OnnxEncoder(FOLDER)
print(model.embed_images([Image.open("photo.jpg")]) @ model.embed_texts(["a dog"]).T)
print(model.classify([Image.open("photo.jpg")], ["cat", "dog"]))  # with the model's own templates
```

|Graph|Takes|
|-|-|
|`image.onnx`|`pixels`: uint8 RGB, [batch, {size}, {size}, 3], not normalised|
|`text.onnx`|{text_inputs}|

Both give `embeddings`: float32 unit rows, [batch, {width}]. `{rules}` has the rules for images and text.
"""


def require_onnx() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for module in ("onnx_ir", "onnxruntime"):
        require_extra(module, "onnx")


@torch.no_grad()
def write_onnx(parts: Pretrained, folder: Path, int8: bool = False) -> Written:
    from diptych.exporters.onnx_graph import Graph
    from diptych.exporters.onnx_towers import build_image_tower, build_text_tower

    model = parts.model
    config = model.config
    text = config.text
    graph = Graph(int8)
    graph.save(folder / "image.onnx", build_image_tower(graph, model.image), config.embed_width)
    graph = Graph(int8)
    graph.save(folder / "text.onnx", build_text_tower(graph, model.text), config.embed_width)
    write_tokenizer(folder, parts.tokenizer, masks_padding=not text.attends_to_padding)
    rules = {
        "format_version": FORMAT_VERSION,
        "int8": int8,
        "embed_width": config.embed_width,
        "logit_scale": model.log_scale.exp().item(),
        "logit_bias": model.logit_bias.item(),
        "label_scale": model.label_scale,
        "templates": model.templates,
        "image": config.image.preprocess.model_dump(mode="json", exclude={"mean", "std"}),
        "text": parts.tokenizer.rules.model_dump(mode="json")
        | {"padded_length": text.positions if text.attends_to_padding else None},
    }
    write_json(folder / RULES_FILE, rules)
    (folder / _PROGRAM).write_text(_program(), encoding="utf-8")
    text_inputs = "`input_ids` and `attention_mask`: int64, [batch, length], padded on the right"
    if text.attends_to_padding:
        text_inputs = f"`input_ids`: int64, [batch, {text.positions}], padded on the right with {text.rules.pad_id}"
    size = config.image.preprocess.size
    usage = _USAGE.format(size=size, text_inputs=text_inputs, width=config.embed_width, rules=RULES_FILE)
    return Written(parts, count_parameters(model), usage)


def _program() -> str:
    """In one file: the module that the encoder imports stands in place of that import."""
    program = inspect.getsource(onnx_encoder)
    return program.replace(f"from {viewing.__name__} import as_viewed\n", inspect.getsource(viewing) + "\n")


def read_onnx(folder: Path) -> OnnxEncoder:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # By itself it ignores a container's or the user's limit.
    return OnnxEncoder(folder, sess_options=options, providers=["CPUExecutionProvider"])
