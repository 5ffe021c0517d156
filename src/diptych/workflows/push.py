"""`diptych push`."""

import os
import re
from pathlib import Path
from typing import Any

from diptych.errors import InputError, first_line
from diptych.files import is_complete
from diptych.models.folder import kind_of
from diptych.models.hub import CONFIG_FILE, MODEL_FILES, hub_client, is_local
from diptych.models.loading import our_folder

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CARD = "README.md"
_FROZEN_FOLDERS = ("encoder", "detector", "lm", "painter", "target_encoder")


def push(model: str | os.PathLike[str], name: str, *, public: bool = False) -> dict[str, Any]:
    """Upload a model folder to the Hugging Face Hub, in one commit. Returns what `diptych push --json` prints.

    A new repository is private unless `public` is set.
    """
    if not is_local(os.fspath(model)) or (folder := our_folder(Path(model).expanduser())) is None:
        raise InputError(f"{model} is no run folder or model folder of Diptych's.")
    if not _REPOSITORY.fullmatch(name):
        raise InputError(f"'{name}' is not a name on the hub. Write it as user/model.")
    kind_of(folder)
    found = sorted(one.relative_to(folder) for one in folder.rglob("*") if one.is_file() and is_complete(one))
    files = [one.as_posix() for one in found if _is_of_a_model(one)]
    hub = hub_client()
    try:
        api = hub.HfApi()
        name = api.create_repo(name, private=not public, exist_ok=True).repo_id
        before = api.model_info(name)
        had = {one.rfilename for one in before.siblings or ()}
        if CONFIG_FILE not in had and had - {".gitattributes", _CARD}:
            raise InputError(f"{name} holds something other than a Diptych model. Give a new name.")
        if public and before.private:
            raise InputError(f"{name} is private. Make it public in its settings on the hub, or leave --public out.")
        # What an earlier model left would be taken for a part of this one.
        stale = [one for one in sorted(had - set(files)) if _is_of_a_model(Path(one))] * (CONFIG_FILE in had)
        changes = [hub.CommitOperationAdd(one, folder / one) for one in files]
        changes += map(hub.CommitOperationDelete, stale)
        commit = api.create_commit(name, changes, commit_message="Upload a Diptych model", parent_commit=before.sha)
    except InputError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        hint = "Pushing needs a token with write access: run `hf auth login`, or set HF_TOKEN."
        raise InputError(f"The hub did not take {name}: {first_line(error)} {hint}") from error
    left_out = [one.as_posix() for one in found if not _is_of_a_model(one)]
    return {"name": name, "revision": commit.oid, "private": bool(before.private), "files": files, "left_out": left_out}


def _is_of_a_model(path: Path) -> bool:
    """Whatever else the user keeps in the folder stays at home."""
    if len(path.parts) == 1:
        return path.name in (CONFIG_FILE, _CARD, "model.safetensors", "tokenizer.json", "spiece.model")
    is_needed = path.name == _CARD or any(map(path.match, MODEL_FILES))
    return path.parts[0] in _FROZEN_FOLDERS and is_needed and not any(part.startswith(".") for part in path.parts)
