"""A grounded model's folder. It names frozen models from the hub with their revisions, and holds copies of others."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from diptych.engine.checkpoints import Checkpoints
from diptych.engine.run_folder import RunFolder
from diptych.engine.stages import START
from diptych.errors import InputError
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.painter import PARTS
from diptych.methods.ground.shape import ENCODER, GROUNDED, LM, PAINTER, ROLES, GroundConfig
from diptych.models.copies import copy_encoder, copy_files
from diptych.models.dual_encoder import filled
from diptych.models.folder import read_config, read_model_weights, writing_model
from diptych.models.folder_kinds import our_folder
from diptych.models.hub import is_local, locate
from diptych.models.transformers_encoder import AnyEncoder
from diptych.shared.vlm.folder import BASE


def save_grounded(
    folder: Path, network: GroundNetwork, card: str, encoder: Callable[[], AnyEncoder] | None = None
) -> None:
    """Given `encoder`, which loads the encoder, local frozen models are copied in. Otherwise they are only named."""
    frozen = network.config.frozen
    local = {role: locate(name) for role, name in frozen.items() if encoder and name and is_local(name)}
    config = naming(network.config, dict.fromkeys(local))
    with writing_model(folder, GROUNDED, config, network.state_dict(), None, card) as draft:
        for role, source in local.items():
            if role == ENCODER and encoder is not None:
                copy_encoder(encoder(), draft)
            else:
                copy_files(our_folder(source) or source, draft / role, {PAINTER: PARTS, LM: [BASE]}.get(role, ()))


def read_grounded(folder: Path) -> GroundNetwork:
    """In its config, the copies are named by their paths."""
    config = read_config(folder, GROUNDED, GroundConfig)
    if not {LM, ENCODER} <= config.frozen.keys() <= set(ROLES):
        raise InputError(f"The list of frozen models in {folder} is damaged.")
    config = naming(config, {role: str(folder.resolve() / role) for role, name in config.frozen.items() if not name})
    with torch.device("meta"):
        network = GroundNetwork(config)
    return filled(network, read_model_weights(folder), folder)


def grounded_at_checkpoint(run: RunFolder, step: int) -> GroundNetwork:
    network = read_grounded(run.stages / START)
    Checkpoints(run.path, keep=0).load(step).copy_into(network)
    return network


def naming(config: GroundConfig, frozen: Mapping[str, str | None]) -> GroundConfig:
    return config.model_copy(update={"frozen": {**config.frozen, **frozen}})
