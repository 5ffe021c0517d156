"""A tuned model's folder: a PEFT adapter, or a whole Transformers model if every weight was trained."""

import os
from dataclasses import replace
from pathlib import Path

from diptych.engine.checkpoints import Checkpoints
from diptych.engine.run_folder import RunFolder
from diptych.engine.stages import START
from diptych.models.copies import copy_files
from diptych.models.folder import writing_model
from diptych.models.folder_kinds import VLM
from diptych.models.hub import CONFIG_FILE, is_local
from diptych.models.quieting import quietly
from diptych.shared.vlm.adapter import Adapter
from diptych.shared.vlm.backbone import Backbone
from diptych.shared.vlm.config import VlmConfig
from diptych.shared.vlm.folder import BASE, VlmParts


def save_vlm(folder: Path, backbone: Backbone, config: VlmConfig, adapter: Adapter | None, card: str) -> None:
    """A base from the hub is named, and a local one is copied."""
    is_named = adapter is not None and not is_local(backbone.name)
    config = config.model_copy(update={"base": backbone.name if is_named else None})
    with writing_model(folder, VLM, config, None, None, card) as draft:
        if adapter is None:
            write_transformers_model(backbone, draft)
            return
        adapter.write(draft, config.base, backbone.connector_name)
        if not is_named:
            copy_files(backbone.folder, draft / BASE)
            (draft / BASE / CONFIG_FILE).unlink(missing_ok=True)


def save_start(folder: Path, backbone: Backbone, config: VlmConfig, adapter: Adapter | None) -> None:
    """What a checkpoint's weights are laid over. The base is only named."""
    with writing_model(folder, VLM, config, None, None, "# A model before its training\n") as draft:
        if adapter is not None:
            adapter.write(draft, None, backbone.connector_name)


def write_transformers_model(backbone: Backbone, folder: Path) -> None:
    import transformers

    with quietly(transformers):
        backbone.model.save_pretrained(os.fspath(folder))
        backbone.processor.save_pretrained(os.fspath(folder))
    for file in folder.glob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private to its owner.


def vlm_at_checkpoint(run: RunFolder, step: int) -> VlmParts:
    start = VlmParts.read(run.stages / START)
    trained = dict(Checkpoints(run.path, keep=0).load(step).chosen_weights())
    if start.adapter is None:
        return replace(start, weights=trained)
    return replace(start, adapter=start.adapter.at_checkpoint(trained))
