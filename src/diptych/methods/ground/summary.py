"""What a grounding run has to say about itself."""

from diptych import console
from diptych.methods.ground.config import GroundOptions
from diptych.methods.ground.shape import GroundConfig, HeadConfig
from diptych.methods.ground.task import GroundTask
from diptych.models.dual_encoder import count_parameters
from diptych.models.hub import unpinned
from diptych.training.card import ModelCard
from diptych.training.splits import DatasetSplits
from diptych.training.summary import describe_length, describe_machine, describe_optimiser, describe_splits

_ROLES = {"lm": "Language", "encoder": "Encoder", "painter": "Painter", "target_encoder": "Target"}


def data_plan(options: GroundOptions, config: GroundConfig, splits: DatasetSplits) -> dict[str, str]:
    """What is known before the encoder runs."""
    frozen = {_ROLES[role]: f"{unpinned(name)}, frozen" for role, name in config.frozen.items()}
    return ({"Start": options.from_} if options.from_ else {}) | frozen | describe_splits(splits, options.weight)


def training_plan(task: GroundTask) -> dict[str, str]:
    options = task.options
    config = task.network.config
    parts = [console.counted(config.img_tokens, "IMG token")]
    weights = {}
    if not config.is_sighted:
        parts.insert(0, f"a prefix of {config.visual_tokens}")
        weights["caption"] = options.caption_weight
    if config.retrieval:
        parts.append(_head("retrieval", config.retrieval))
        weights["retrieval"] = options.retrieval_weight
    if config.generation:
        parts.append(_head("generation", config.generation))
        weights["generation"] = options.generation_weight
    objective = ", ".join(name if weight == 1 else f"{name} × {weight:g}" for name, weight in weights.items() if weight)
    if options.join_chance and not config.is_sighted:
        objective += f"; rows are joined in {options.join_chance:.0%} of the batches"
    return {
        "Trained": f"{', '.join(parts)}; {count_parameters(task.network):,} parameters",
        "Objective": objective,
        "Length": describe_length(options, task.order),
        "Optimiser": describe_optimiser(options),
        "Machine": describe_machine(options, task.runtime),
    }


def ground_card(config: GroundConfig) -> ModelCard:
    call = (
        'chat([Path("image.jpg"), "a text"], index="path/to/an/index")'
        if config.img_tokens
        else 'caption([Path("image.jpg")])'
    )
    usage = f"""The frozen models are copied into this folder, or named with their revisions in `diptych.json`.
Their licences and that of the data apply to it. The method is GILL (Koh et al., 2023).

```python
from pathlib import Path

import diptych

diptych.load("path/to/this/folder").{call}
```"""
    paths = list(filter(None, config.frozen.values()))
    return ModelCard("A grounded language model", "image-text-to-text", usage, paths)


def _head(name: str, head: HeadConfig) -> str:
    size = f"{head.tokens}×{head.width}" if head.tokens > 1 else str(head.width)
    return f"a {'linear head' if head.kind == 'linear' else 'mapper'} to {size} for {name}"
