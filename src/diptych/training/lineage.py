"""What a stored model passes on to a run or a score: the record of what it has seen, and its templates."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from safetensors import safe_open

from diptych import console
from diptych.data.config import DataOptions
from diptych.data.sources.listing import list_rows
from diptych.data.sources.names import Source, split_cap
from diptych.data.splits.seen import Seen, Traces
from diptych.data.text.templates import SHORT, resolve_templates
from diptych.engine.run_folder import RunFolder, RunRecord, checkpoint_at
from diptych.errors import InputError
from diptych.exporters.config import EXPORT_TITLE
from diptych.files import text_path
from diptych.hpo.folder import best_run
from diptych.models.config import DualEncoderConfig
from diptych.models.folder_kinds import DUAL_ENCODER, WEIGHTS_FILE, is_onnx_export, kind_of, our_folder
from diptych.models.hub import locate

Name = str | os.PathLike[str]
NO_RECORD = "has no full record of what it was trained on, so some of the scored rows may not be new to it."


def seen_by(name: Name) -> Seen:
    if (found := checkpoint_at(name)) is not None:
        return Seen.read(found[0].path)
    if is_onnx_export(name):
        return Seen(is_complete=False)
    if (folder := _own_folder(name)) is None:
        card = Path(name).expanduser() / "README.md"
        return Seen(is_complete=not (card.is_file() and card.read_bytes().startswith(EXPORT_TITLE.encode())))
    seen = Seen.read(folder)
    if not seen.is_complete and (folder / WEIGHTS_FILE).is_file():
        # In format 1, a model that learned from text kept those texts' hashes among its weights.
        with safe_open(text_path(folder) / WEIGHTS_FILE, "numpy") as weights:
            if "seen_texts" in weights.keys():  # noqa: SIM118
                return seen | Seen(Traces(weights.get_tensor("seen_texts")))
    return seen


def seen_by_all(names: Iterable[Name]) -> tuple[Seen, list[str]]:
    """With a note on each model that cannot tell."""
    seen = Seen()
    notes = []
    for name in dict.fromkeys(map(str, names)):
        own = seen_by(name)
        seen |= own
        if not own.is_complete:
            notes.append(f"{name} {NO_RECORD}")
    return seen, notes


def inherited_group(seen: Seen, sources: Sequence[Source], options: DataOptions) -> str | None:
    """The column that grouped a model's training data, if these sources have it too."""
    if not seen.column or options.group is not None:
        return None
    grouped = options.replace(group=seen.column)
    try:
        listings = [list_rows(split_cap(source)[0], grouped, True, ("image",), 1)[0] for source in sources]
    except InputError:
        return None  # Reading them in earnest says why.
    if not all("group" in listing.roles for listing in listings):
        return None
    console.note(f"Rows are grouped by '{seen.column}', as they were for the model.")
    return seen.column


def templates_of(name: Name | None) -> list[str]:
    """Of a dual encoder, without loading its weights."""
    from diptych.models.folder import read_config, read_labelling, with_templates  # It imports torch.

    if name is not None and (found := checkpoint_at(name)) is not None:
        run, record, _ = found
        choices = record.resolved.get("templates", SHORT)
        return resolve_templates(
            [choice if choice in ("short", "long") or "{}" in choice else run.find(choice) for choice in choices]
        )
    if name is None or (folder := _own_folder(name)) is None or kind_of(folder) != DUAL_ENCODER:
        return list(read_labelling(Path(name).expanduser()).get("templates", SHORT) if name else SHORT)
    return list(with_templates(read_config(folder, DUAL_ENCODER, DualEncoderConfig), folder).templates or SHORT)


def record_of(name: Name) -> RunRecord | None:
    """Of the run that made a model, if the model is still in it. That of a search is its best trial's."""
    if (found := checkpoint_at(name)) is not None:
        return found[1]
    folder = Path(name).expanduser()
    folder = folder.parent if folder.name == "model" else folder
    return (best_run(folder) or RunFolder(folder)).record()


def _own_folder(name: Name) -> Path | None:
    path = Path(name).expanduser()
    return None if path.is_file() else our_folder(locate(os.fspath(name), weights=False))
