"""A model with its adapter merged, as a plain checkpoint of Transformers'."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diptych.errors import InputError
from diptych.exporters.parity import MIN_COSINE
from diptych.files import refuse_used, staged, text_path
from diptych.methods.vlm.folder import write_transformers_model
from diptych.models.dual_encoder import count_parameters
from diptych.models.privacy import content_to_share
from diptych.models.quieting import quietly
from diptych.models.runtime import choose_runtime
from diptych.shared.vlm.adapter import add_lora
from diptych.shared.vlm.backbone import Backbone
from diptych.shared.vlm.config import Prompts, VlmConfig
from diptych.shared.vlm.folder import VlmParts
from diptych.shared.vlm.inference import DESCRIBE
from diptych.shared.vlm.model import merged_backbone
from diptych.shared.vlm.probing import probe_still
from diptych.shared.vlm.template import Turn

_CARD = """# A vision-language model exported from Diptych

It is in fp32, with any adapter merged. `FOLDER` is this folder's path.

```python
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(FOLDER)
model = AutoModelForImageTextToText.from_pretrained(FOLDER)
image = Image.open("image.jpg").convert("RGB")
content = [{{"type": "image", "image": image}}, {{"type": "text", "text": {request}}}]
inputs = processor.apply_chat_template(
    [{{"role": "user", "content": content}}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
    processor_kwargs={settings!r},
)
written = model.generate(**inputs, max_new_tokens=64, do_sample=False)
print(processor.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())
```

Lowest cosine of its logits to the original's: {cosine:.5f}.
"""


@torch.no_grad()
def export_vlm(parts: VlmParts, folder: Path) -> dict[str, Any]:
    """The entries of the result that describe what was written."""
    config = parts.config or VlmConfig()
    request = _example_request(config.prompts)
    expected = _unmerged_logits(parts, config, request)
    backbone = merged_backbone(parts, choose_runtime("cpu", "fp32"))
    settings = backbone.tile_settings(config.tiles)
    for name, value in settings.items():
        setattr(backbone.processor.image_processor, name, value)
    parameters = count_parameters(backbone.model)
    with staged(folder) as draft:
        draft.mkdir()
        write_transformers_model(backbone, text_path(draft))
        del backbone
        for file in draft.glob("*.json"):
            if (content := content_to_share(file)) is not None:
                file.write_bytes(content)
        cosine = float(torch.cosine_similarity(expected, _read_logits(text_path(draft), request, settings)).min())
        if not cosine >= MIN_COSINE:
            raise InputError(
                f"The export's logits have a cosine of {cosine:.4f} to this model's, below {MIN_COSINE}, so nothing "
                "was written. Check the model's weights."
            )
        card = _CARD.format(request=json.dumps(request, ensure_ascii=False), settings=settings, cosine=cosine)
        (draft / "README.md").write_text(card, encoding="utf-8")
        sizes = {file.name: file.stat().st_size for file in sorted(draft.iterdir())}
        refuse_used(folder)
    notes = (
        ["It was trained with its vision tower in int8, which the export computes in floats."] if config.int8 else []
    )
    return {
        "files": list(sizes),
        "bytes": sum(sizes.values()),
        "parameters": parameters,
        "exported_parameters": parameters,
        "parity": {"logits": cosine},
        "notes": notes,
    }


def _example_request(prompts: Prompts) -> str:
    if prompts.caption is not None:
        return prompts.caption
    return DESCRIBE if prompts.question is None else f"{prompts.question}\nWhat is this?".strip()


def _unmerged_logits(parts: VlmParts, config: VlmConfig, request: str) -> Tensor:
    """As in training."""
    runtime = choose_runtime("cpu", "fp32")
    if parts.adapter is None:
        backbone = merged_backbone(parts, runtime)
    else:
        backbone = Backbone(parts.base, runtime)
        add_lora(backbone, parts.adapter.rank, 0.0)
        parts.adapter.load_into(backbone)
    text = backbone.template.prompt([Turn("user", [probe_still(), request])]).text
    inputs = backbone.inputs(text, [probe_still().open()], config.tiles, backbone.template.adds_start(text))
    return _centred(backbone.model(**inputs).logits)


def _read_logits(folder: Path, request: str, settings: dict[str, Any]) -> Tensor:
    """With Transformers alone."""
    import transformers

    with quietly(transformers):
        processor = transformers.AutoProcessor.from_pretrained(os.fspath(folder))
        model = transformers.AutoModelForImageTextToText.from_pretrained(os.fspath(folder))
    content = [{"type": "image", "image": probe_still().open()}, {"type": "text", "text": request}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=settings,
    )
    return _centred(model(**inputs).logits)


def _centred(logits: Tensor) -> Tensor:
    """[1,L,V] -> [L,V]. A constant on a position's logits changes nothing."""
    return logits[0] - logits[0].mean(1, keepdim=True)
