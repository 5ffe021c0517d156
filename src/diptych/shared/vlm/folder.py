"""What a vision-language model is made of: a pretrained model, and perhaps an adapter in a model folder of ours."""

import os
from dataclasses import dataclass

from diptych.errors import InputError
from diptych.models.dual_encoder import Weights
from diptych.models.folder import read_config
from diptych.models.folder_kinds import VLM, our_folder
from diptych.models.hub import CONFIG_FILE, locate, locate_rules, pinned
from diptych.shared.vlm.adapter import Adapter
from diptych.shared.vlm.config import VlmConfig

BASE = "base"  # the folder that a local base model is copied to


@dataclass(frozen=True)
class VlmParts:
    base: str  # a folder, or a hub name with its revision
    config: VlmConfig | None = None  # None for a model that Diptych has not trained
    adapter: Adapter | None = None
    weights: Weights | None = None  # in place of the base's own, at a checkpoint of a run that trains them all

    @classmethod
    def read(cls, name: str | os.PathLike[str]) -> "VlmParts":
        name = os.fspath(name)
        if our_folder(locate_rules(name)) is None:
            return cls(pinned(name))
        folder = locate(name)
        folder = (our_folder(folder) or folder).absolute()
        config = read_config(folder, VLM, VlmConfig)
        adapter = Adapter.read(folder) if config.has_adapter else None
        if (folder / BASE).is_dir():
            return cls(str(folder / BASE), config, adapter)
        if config.base is None and adapter is None:
            return cls(str(folder), config)
        if config.base is None:
            raise InputError(f"{name} lacks its folder '{BASE}', which holds the model that it adapts.")
        try:
            locate(config.base)
        except InputError as error:
            raise InputError(
                f"{name} needs its base model. {error} If you have a copy, put it beside the model's {CONFIG_FILE} as "
                f"a folder named {BASE}."
            ) from error
        return cls(config.base, config, adapter)
