"""The models and indexes that a server was given, by name, and what each can do."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from diptych import console
from diptych.commands.loading import load
from diptych.commands.served import Verb, embedding_fingerprint, keep_off_disk, verbs_of
from diptych.data.config import DataOptions
from diptych.errors import InputError, suggest
from diptych.exporters.config import TOWERS
from diptych.exporters.exported_encoder import ExportedEncoder
from diptych.indexing.browsing import Browser
from diptych.indexing.manifest import Manifest, is_index
from diptych.indexing.store import Index
from diptych.models.config import DEFAULT_MODEL
from diptych.models.folder_kinds import our_folder
from diptych.models.hub import is_local, pinned, unpinned
from diptych.serving.config import ServeOptions
from diptych.serving.errors import NotFoundError
from diptych.serving.plain_data import PlainData, is_plain_data
from diptych.workbench.jobs import Job

if TYPE_CHECKING:
    from diptych.commands.torch_models import Model


@dataclass
class ServedModel:
    name: str
    given: str
    model: Model
    verbs: list[Verb]


@dataclass
class ServedIndex:
    name: str
    store: Index
    embedder: ServedModel
    data: PlainData | None = None  # that it is still to be filled with
    filling: Job = field(default_factory=lambda: Job("Indexing"))

    def __post_init__(self) -> None:
        self.browser = Browser(self.store)


class ModelRegistry:
    """An index brings its model along."""

    def __init__(self, names: Sequence[str], machine: ServeOptions) -> None:
        self.models: dict[str, ServedModel] = {}
        self.indexes: dict[str, ServedIndex] = {}
        self._machine = machine
        self._by_place: dict[str, ServedModel] = {}
        self._trained: str | None = None
        data = {name: PlainData(name, machine) for name in dict.fromkeys(names) if is_plain_data(name)}
        indexes = [name for name in names if name in data or is_index(Path(name))]
        machine.require("no folder or table of images is served", data, "encoder", *DataOptions.model_fields)
        machine.require("there are no images to label. Serve a folder, a table or an index", indexes, "out")
        for name in names:
            if name not in indexes:
                self._add_model(name)
        for place, name in {os.path.abspath(name): name for name in indexes}.items():
            if name in data:
                self._add_data(data[name])
            else:
                self._add_index(Path(place))
        has_vlm = any(hasattr(served.model, "asked_with") for served in self.models.values())
        machine.require("no vision-language model is served", has_vlm, "tiles")

    def model(self, name: str | None, verb: Verb) -> ServedModel:
        """By its served name, or as it was given to `serve`. Without a name, the only model that has the verb."""
        able = {served.name: served for served in self.models.values() if verb in served.verbs}
        if name is None and len(able) > 1 and self._trained is not None and verb == "embed":
            del able[self._trained]  # It embeds as its encoder does.
        if name not in able:
            name = next((served.name for served in able.values() if served.given == name), name)
        return able[_chosen(name, able, f"model that can {verb}")]

    def index(self, name: str | None) -> ServedIndex:
        served = self.indexes[_chosen(name, self.indexes, "index")]
        if not is_index(served.store.folder):
            raise NotFoundError(f"The index '{served.name}' has been moved or deleted. Put it back, or serve it anew.")
        return served

    def set_trained(self, folder: Path, model: Model) -> None:
        """The newest classifier from the page takes the place of the one before."""
        name = self._trained = self._trained or _unused_name("classifier", self.models)
        self.models = {name: ServedModel(name, str(folder), model, verbs_of(model))} | {
            other: served for other, served in self.models.items() if other != name
        }

    def _add_model(self, given: str) -> ServedModel:
        folder = Path(given).expanduser()
        place = os.path.realpath(our_folder(folder) or folder) if is_local(given) else pinned(given)
        if place not in self._by_place:
            console.note(f"Loading {given}.")
            model = load(
                os.path.abspath(folder) if is_local(given) else given,
                device=self._machine.device,
                precision=self._machine.precision,
                workers=0,
            )
            if self._machine.tiles is not None and hasattr(model, "asked_with"):
                model = model.asked_with(self._machine.tiles, None)
            keep_off_disk(model)
            if isinstance(model, ExportedEncoder):
                for tower in model.rules.towers:  # A damaged graph should not wait for a request.
                    model.session(tower)
            verbs = verbs_of(model)
            if not verbs:
                raise InputError(f"{given} cannot be served: it takes precomputed regions, or has no task yet.")
            name = _unused_name(_short_name(given), self.models)
            self.models[name] = self._by_place[place] = ServedModel(name, given, model, verbs)
        return self._by_place[place]

    def _add_data(self, data: PlainData) -> None:
        embedder = self._add_model(self._machine.encoder or DEFAULT_MODEL)
        if "embed" not in embedder.verbs:
            raise InputError(f"--encoder {embedder.given} has no embeddings, so it cannot index images.")
        folder = data.index_for(embedder.model, embedding_fingerprint(embedder.model))
        name = _unused_name(console.one_line(Path(os.path.abspath(data.given)).name or "images"), self.indexes)
        self.indexes[name] = ServedIndex(name, Index(folder), embedder, data)

    def _add_index(self, folder: Path) -> None:
        manifest = Manifest.read(folder)
        if not manifest.is_complete:
            console.warn(f"{folder} is unfinished. Run `diptych index` again to complete it.")
        # A model that has moved is found among the given ones.
        candidates = sorted(self.models.values(), key=_missing_towers)
        fitting = (served for served in candidates if embedding_fingerprint(served.model) == manifest.fingerprint)
        embedder = next(fitting, None) or self._add_model(manifest.find_model(folder, "Serve it beside the index."))
        name = _unused_name(_short_name(str(folder)), self.indexes)
        manifest.require(embedding_fingerprint(embedder.model), folder)
        self.indexes[name] = ServedIndex(name, Index(folder), embedder)


def _missing_towers(served: ServedModel) -> tuple[bool, bool]:
    """Exports of one model fit the same indexes. Most searches need the text tower, and some the image tower."""
    towers = served.model.rules.towers if isinstance(served.model, ExportedEncoder) else TOWERS
    return "text" not in towers, "image" not in towers


def _short_name(given: str) -> str:
    if not is_local(given):
        return unpinned(given)
    path = Path(os.path.abspath(Path(given).expanduser()))
    return console.one_line((path.parent.name if path.name == "model" else path.name) or "model")


def _unused_name(name: str, taken: Collection[str]) -> str:
    """The first of `name`, `name-2`, `name-3`, ... that is not taken."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}-{number}"
    return candidate


def _chosen(name: str | None, known: Collection[str], what: str) -> str:
    if name is not None and name in known:
        return name
    if not known:
        raise NotFoundError(f"This server has no {what}.")
    if name is not None:
        hint = suggest(name[:200], known)
        raise NotFoundError(f"'{name[:100]}' is no {what} here. There is: {', '.join(known)}.{hint}")
    if len(known) > 1:
        raise InputError(f"Name the {what}: {', '.join(known)}.")
    return next(iter(known))
