"""What a run has to say about itself."""

from collections import Counter

from diptych import console
from diptych.data.dataset import Dataset
from diptych.engine.task import trainable_parameters
from diptych.methods.vlm.config import VlmOptions
from diptych.methods.vlm.data import kind_of
from diptych.methods.vlm.prompts import classes_to_offer
from diptych.methods.vlm.task import VlmTask
from diptych.models.hub import unpinned
from diptych.shared.vlm.config import Prompts, VlmConfig
from diptych.shared.vlm.inference import VlmInference
from diptych.shared.vlm.packed_runner import PackedRunner
from diptych.training.card import ModelCard
from diptych.training.splits import DatasetSplits
from diptych.training.summary import describe_length, describe_machine, describe_optimiser, describe_splits

_NOUNS = {"caption": "caption", "question": "question", "conversation": "chat answer", "fields": "JSON object"}


def data_plan(options: VlmOptions, splits: DatasetSplits) -> dict[str, str]:
    """What is known before the images are encoded."""
    kinds = Counter(map(kind_of, splits.train.samples))
    return {
        "Start": unpinned(options.from_),
        **describe_splits(splits, options.weight),
        "Read as": ", ".join(console.counted(count, _NOUNS[kind]) for kind, count in kinds.items()),
    }


def training_plan(task: VlmTask) -> dict[str, str]:
    options = task.options
    model = task.model
    lora = f"LoRA of rank {options.lora_rank} on the language model"
    parts = {"lora": lora, "connector": f"{lora}, and the connector", "all": "every weight"}[options.train]
    count = sum(weight.numel() for weight in trainable_parameters(task.module).values())
    return {
        "Trained": f"{parts}; {count:,} parameters",
        "Prompt": _quoted(model.config.prompts) or "as in the data",
        "Images": _describe_images(model),
        "Length": describe_length(options, task.order),
        "Optimiser": describe_optimiser(options),
        "Machine": describe_machine(options, task.runtime.with_int8(model.backbone.is_int8)),
    }


def describe_baseline(start: VlmConfig | None, fitting: Prompts, dataset: Dataset) -> str:
    if start is not None:
        return "the model that the run started from"
    if fitting.fields:
        return "the untuned model, asked briefly for each field"
    if classes_to_offer(dataset):
        return "the untuned model, choosing among the class names"
    return f"the untuned model, told {told}" if (told := _quoted(fitting)) else "the untuned model"


def vlm_card(config: VlmConfig) -> ModelCard:
    call = 'caption(["image.jpg"])' if config.prompts.caption else 'ask("image.jpg", "a question")'
    kind = "a Transformers model"
    if config.has_adapter:
        kind = "a PEFT adapter (LoRA: Hu et al., 2021). Its base is named in `diptych.json`, or copied to `base/`"
    usage = f"""This folder is also {kind}.
The licences of the base model and of the data apply to it. `diptych.json` has the prompts that it was trained with.

```python
import diptych

diptych.load("path/to/this/folder").{call}
```"""
    return ModelCard("A vision-language model", "image-text-to-text", usage, list(filter(None, [config.base])))


def _quoted(prompts: Prompts) -> str:
    return " or ".join(f"'{text}'" for text in dict.fromkeys((prompts.caption, prompts.question)) if text)


def _describe_images(model: VlmInference) -> str:
    tiles = model.config.tiles
    is_set = model.backbone.tile_settings(tiles)
    size = f"up to {console.counted(tiles, 'tile')}" if tiles and is_set else "as the model's processor cuts them"
    is_packed = isinstance(model.runner, PackedRunner)
    return f"{size}; " + ("an image's rows share its tokens" if is_packed else "this family reads one row at a time")
