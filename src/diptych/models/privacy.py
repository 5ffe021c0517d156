"""What a model folder gives away about the machine and the data that it was made with."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from diptych.console import one_line
from diptych.data.sources.names import is_url, name_of, split_cap
from diptych.files import read_json
from diptych.models.class_head import HEAD_FILE
from diptych.models.folder_kinds import VLM
from diptych.models.hub import CONFIG_FILE

CARD_FILE = "README.md"
HUBS_LEFT_OUT = (
    "The correction for hubs is left out, since it holds embeddings of training captions. Without it, text searches "
    "may score a little lower. --share-training-text includes it."
)
_TRAINED_FIRST_TOKENS = ("<pad>", "<start>", "<end>"), ("<unknown>",)  # of the tokenizers that Diptych trains
_PATH_KEY = re.compile(r"_?name_or_path|\w+_file|cache_dir")
_LOCAL = re.compile(r"[/\\~.]|[A-Za-z]:|[^/]*/[^/]*/")  # not a name on the hub
_HAS_PARENT = re.compile(r"[^/\\][/\\][^/\\]|^/.")
_LARGEST_CONFIG = 4 << 20
# In format 1, the paragraph below the title and the indented block named the data and the base model.
_NAMING_PATHS = re.compile(r"(?<=with Diptych\n\n)[^\n]*\n\n(?=    )|^(?:    [^\n]*\n)+\n?", re.MULTILINE)


def card_without_paths(card: str, names: Iterable[str]) -> str:
    """Each of these files, folders and URLs keeps only its last part. A name on the hub stays whole."""
    short: dict[str, str] = {}
    for source in names:
        name = name_of(split_cap(source)[0])
        home = os.path.expanduser(name)
        if is_url(name) or os.path.exists(home) or _LOCAL.match(name) or re.search(r"[*?{\[]", name):
            if is_url(name):
                spellings = [name]
                last = PurePath(name).name
            else:
                spellings = [name, home, str(Path(home)), os.path.abspath(home), os.path.realpath(home)]
                last = PurePath(os.path.abspath(home)).name
            short |= {spelling.rstrip("/"): last for spelling in spellings if _HAS_PARENT.search(spelling)}
    escaped = {one_line(path): one_line(last) for path, last in short.items()} | short
    pattern = "|".join(map(re.escape, sorted(escaped, key=len, reverse=True)))
    return re.sub(pattern, lambda match: escaped[match[0]], card) if pattern else card


def content_to_share(file: Path) -> bytes | None:
    """None if the file can leave as it is."""
    if file.name == CARD_FILE and (file.parent / CONFIG_FILE).is_file():
        is_old = read_json(file.parent / CONFIG_FILE).get("format_version") == 1
        return _NAMING_PATHS.sub("", file.read_text(encoding="utf-8", errors="replace")).encode() if is_old else None
    if file.suffix != ".json" or file.name == CONFIG_FILE or file.stat().st_size > _LARGEST_CONFIG:
        return None
    try:
        config = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        return None
    cleaned = _without_paths(config)
    return None if cleaned == config else json.dumps(cleaned, indent=2).encode()


def training_text_in(folder: Path) -> list[str]:
    """What anyone with the folder can read of the texts that its models were trained on."""
    leaks = []
    for path in sorted(folder.glob(f"**/{CONFIG_FILE}")):
        described = read_json(path)
        config = described.get("config", {})
        where = "" if path.parent == folder else f" in {path.parent.name}/"
        space = config.get("space", {})
        if space.get("concepts"):
            leaks.append(f"{len(space['concepts']):,} phrases of its corpus, such as '{space['concepts'][-1]}'")
        if space.get("bank_size"):
            leaks.append(f"embeddings of {space['bank_size']:,} of its sentences, which its own decoder can write out")
        if config.get("bag_size"):
            leaks.append("the tokens of each of those sentences, without their order")
        if copied := config.get("copied_texts"):
            leaks.append(f"{max(map(len, copied.values())):,} of its training texts, word for word")
        if space:
            leaks.append("a decoder that may repeat training sentences word for word")
        if described.get("kind") == VLM:
            leaks.append(f"a language model{where} that may repeat its training texts word for word")
        if answers := config.get("answers") or config.get("labels"):
            leaks.append(f"{len(answers):,} answers or labels of its data, such as '{answers[-1]}'")
        if path.with_name(HEAD_FILE).is_file():
            leaks.append("the names of its classes, each with the mean embedding of its images")
        if _is_trained(path.with_name("tokenizer.json")):
            leaks.append(f"a tokenizer{where} that was trained on its texts, and holds their words, rare names too")
    return leaks


def _is_trained(tokenizer: Path) -> bool:
    added = read_json(tokenizer).get("added_tokens", []) if tokenizer.is_file() else []
    tokens = tuple(token.get("content") for token in added)
    return any(tokens[: len(first)] == first for first in _TRAINED_FIRST_TOKENS)


def _without_paths(config: Any) -> Any:
    """Transformers and diffusers note in their configs where they were loaded from."""
    if not isinstance(config, dict):
        return config
    return {
        key: _without_paths(value)
        for key, value in config.items()
        if not (isinstance(value, str) and _PATH_KEY.fullmatch(key) and (_LOCAL.match(value) or os.path.exists(value)))
    }
