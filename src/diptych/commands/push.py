"""`diptych push`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from diptych import console
from diptych.errors import InputError, first_line
from diptych.files import is_complete
from diptych.models.class_head import HEAD_FILE
from diptych.models.folder_kinds import VLM, kind_of, our_folder
from diptych.models.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG_FILE, MODEL_FILES, hub_client, is_local
from diptych.models.hubs import HUBS_FILE
from diptych.models.privacy import CARD_FILE, HUBS_LEFT_OUT, content_to_share, training_text_in

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FROZEN_FOLDERS = ("encoder", "detector", "lm", "painter", "target_encoder", "base")
_OWN_FILES = {
    *(CONFIG_FILE, CARD_FILE, HEAD_FILE, HUBS_FILE, ADAPTER_CONFIG, ADAPTER_WEIGHTS),
    *("model.safetensors", "tokenizer.json", "spiece.model"),
}
# Of a vision-language model whose every weight was trained.
_TRANSFORMERS_FILES = (
    *("config.json", "generation_config.json", "*processor_config.json", "tokenizer_config.json", "tokenizer.model"),
    *("chat_template.jinja", "model-*-of-*.safetensors", "model.safetensors.index.json"),
)


def push(
    model: str | os.PathLike[str],
    name: str,
    *,
    public: bool = False,
    share_training_text: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Upload a model folder to the Hugging Face Hub, in one commit. Returns what `diptych push --json` prints.

    The repository is private unless `public` is set. A model that holds training text also needs `share_training_text`.
    Without that, the captions' embeddings that correct for hubs are left out.
    """
    if not is_local(os.fspath(model)) or (folder := our_folder(Path(model).expanduser())) is None:
        raise InputError(f"{model} is no run folder or model folder of Diptych's.")
    if not _REPOSITORY.fullmatch(name):
        raise InputError(f"'{name}' is not a name on the hub. Write it as user/model.")
    has_hubs = (folder / HUBS_FILE).is_file()
    if share_training_text and not (public or has_hubs):
        raise InputError("--share-training-text would have no effect: it belongs to --public.")
    is_whole_vlm = kind_of(folder) == VLM and not (folder / ADAPTER_CONFIG).exists()
    paths = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and is_complete(path))
    sent = [
        path for path in paths if _is_model_file(path, is_whole_vlm) and (share_training_text or path.name != HUBS_FILE)
    ]
    contents = {path.as_posix(): content_to_share(folder / path) or folder / path for path in sent}
    sizes = {
        file: len(content) if isinstance(content, bytes) else content.stat().st_size
        for file, content in contents.items()
    }
    texts = training_text_in(folder)
    if has_hubs and share_training_text:
        texts.append("the embeddings of some of its captions, from which their words can be guessed")
    elif has_hubs:
        console.warn(HUBS_LEFT_OUT)
    console.note(_describe(name, public, sizes, texts))
    if public and texts and not (share_training_text or dry_run):
        raise InputError(
            f"{model} holds {'; '.join(texts)}. If everyone may read that, add --share-training-text. "
            "Or leave --public out."
        )
    result = {
        "name": name,
        "revision": None,
        "private": not public,
        "files": list(contents),
        "bytes": sum(sizes.values()),
        "training_text": texts,
        "left_out": [path.as_posix() for path in paths if path not in sent],
    }
    return result if dry_run else result | _upload(name, contents, public)


def _describe(name: str, public: bool, sizes: Mapping[str, int], texts: Sequence[str]) -> str:
    lines = [f"For the {'public' if public else 'private'} repository {name}:"]
    lines += (f"{console.format_bytes(size):>10}  {file}" for file, size in sizes.items())
    if texts:
        lines += ["These files hold:", *(f"  {text}" for text in texts)]
    return "\n".join(map(console.one_line, lines))


def _upload(name: str, contents: Mapping[str, bytes | Path], public: bool) -> dict[str, Any]:
    hub = hub_client()
    try:
        api = hub.HfApi()
        name = api.create_repo(name, private=not public, exist_ok=True).repo_id
        before = api.model_info(name)
        existing = {sibling.rfilename for sibling in before.siblings or ()}
        if CONFIG_FILE not in existing and existing - {".gitattributes", CARD_FILE}:
            raise InputError(f"{name} holds something other than a Diptych model. Give a new name.")
        if public and before.private:
            raise InputError(f"{name} is private. Make it public in its settings on the hub, or leave --public out.")
        if not public and not before.private:
            raise InputError(f"{name} is public, so nothing was sent. Add --public, or give a new name.")
        # What an earlier model left would be taken for a part of this one.
        stale = []
        if CONFIG_FILE in existing:
            had_vlm = "chat_template.jinja" in existing
            stale = [file for file in sorted(existing - set(contents)) if _is_model_file(Path(file), had_vlm)]
        changes = [hub.CommitOperationAdd(file, content) for file, content in contents.items()]
        changes += map(hub.CommitOperationDelete, stale)
        commit = api.create_commit(name, changes, commit_message="Upload a Diptych model", parent_commit=before.sha)
    except InputError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        hint = "Pushing needs a token with write access: run `hf auth login`, or set HF_TOKEN."
        raise InputError(f"The hub did not take {name}: {first_line(error)} {hint}") from error
    return {"name": name, "revision": commit.oid}


def _is_model_file(path: Path, is_vlm: bool) -> bool:
    """Whatever else the user keeps in the folder is not uploaded."""
    if len(path.parts) == 1:
        return path.name in _OWN_FILES or (is_vlm and any(map(path.match, _TRANSFORMERS_FILES)))
    is_needed = path.name == CARD_FILE or any(map(path.match, MODEL_FILES))
    return path.parts[0] in _FROZEN_FOLDERS and is_needed and not any(part.startswith(".") for part in path.parts)
