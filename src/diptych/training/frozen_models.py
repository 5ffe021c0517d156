"""Where the frozen models that a stored model was trained on are today."""

import os
from dataclasses import dataclass

from diptych import console
from diptych.engine.run_folder import checkpoint_at
from diptych.errors import InputError
from diptych.models.copies import ENCODER
from diptych.models.folder_kinds import our_folder
from diptych.models.hub import CONFIG_FILE, locate
from diptych.training.lineage import Name, record_of


@dataclass(frozen=True)
class FrozenModels:
    model: Name
    encoder: str | None = None  # as the user has given it

    def find(self, role: str, stored: str) -> str:
        """A copy in the model's folder, under the role's name, comes before the hub."""
        if role == ENCODER and self.encoder is not None:
            return self.encoder
        if (checkpoint := checkpoint_at(self.model)) is not None:
            run = checkpoint[0]
            folder = run.model
            stored = run.find(stored) if os.path.isabs(stored) else stored
            return str(folder / role) if (folder / role).is_dir() and not os.path.isdir(stored) else stored
        folder = locate(os.fspath(self.model))
        copy = (our_folder(folder) or folder).resolve() / role
        return str(copy) if copy.is_dir() else stored

    def require(self, role: str, name: str) -> None:
        """Says how to go on without the hub."""
        try:
            locate(name)
        except InputError as error:
            if role == ENCODER and self.encoder is not None:
                raise
            flag = "give it as --encoder, or " if role == ENCODER else ""
            raise InputError(
                f"{self.model} needs its frozen {role}. {error} If you have a copy, {flag}put it beside the model's "
                f"{CONFIG_FILE} as a folder named {role}."
            ) from error

    def check_encoder(self, name: str, stored: str, found: str, expected: str) -> None:
        """`found` and `expected` are fingerprints. Models in format 1 have theirs only in their run."""
        if name == stored:
            return
        record = None if expected else record_of(self.model)
        if not (expected := expected or (record.inputs.get("the encoder", "") if record else "")):
            console.warn(
                f"{self.model} does not record its encoder's weights, so {name} is taken for {stored} on trust."
            )
        elif found != expected:
            raise InputError(f"The encoder at {name} is not the one that {self.model} was trained with, {stored}.")
