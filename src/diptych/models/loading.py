"""From whatever names a model to its weights and tokenizer."""

import os
from collections.abc import Callable

from diptych.data.text.tokenizer import Tokenizer
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder import load_model_folder, read_labelling
from diptych.models.folder_kinds import our_folder
from diptych.models.hub import is_in_transformers_form, is_open_clip, locate, locate_rules
from diptych.models.importers.clip import import_dual_encoder
from diptych.models.importers.open_clip import import_open_clip, import_open_clip_tokenizer
from diptych.models.importers.processors import import_tokenizer
from diptych.models.importers.source import Source
from diptych.models.runtime import Runtime
from diptych.models.transformers_encoder import AnyEncoder, TransformersEncoder, needs_transformers

# Opens a model by its name. The one that commands pass also knows the checkpoints of every method.
Opener = Callable[[str], Pretrained]


def load_pretrained(model: str | os.PathLike[str]) -> Pretrained:
    name = os.fspath(model)
    folder = locate_rules(name)
    if our_folder(folder):
        return load_model_folder(our_folder(locate(name)) or folder)
    source = Source(name, folder)
    if is_in_transformers_form(source.folder):
        source = source.with_weights()
    parts = import_open_clip(source) if is_open_clip(source.folder) else import_dual_encoder(source)
    labelling = read_labelling(source.folder)
    config = parts.model.config
    if value_range := labelling.pop("value_range", None):
        rules = config.image.preprocess.model_copy(update={"value_range": value_range})
        labelling["image"] = config.image.model_copy(update={"preprocess": rules})
    if not labelling:
        return parts
    return Pretrained(parts.model.reconfigured(config.model_copy(update=labelling)), parts.tokenizer)


def load_any_encoder(name: str, runtime: Runtime, workers: int | None, open_model: Opener) -> AnyEncoder:
    """For a model that stays frozen, and so may be of a family without an importer."""
    source = Source.open(name)
    is_ours = is_open_clip(source.folder) or not needs_transformers(source)
    return Encoder(open_model(name), runtime, workers) if is_ours else TransformersEncoder(source, runtime)


def load_tokenizer(name: str, max_length: int) -> Tokenizer:
    """A model's tokenizer, or one that stands alone."""
    folder = locate(name, weights=False)
    if ours := our_folder(folder):
        return load_model_folder(ours).tokenizer.with_max_length(max_length)
    if is_open_clip(folder):
        return import_open_clip_tokenizer(Source(name, folder), max_length)
    return import_tokenizer(Source(name, folder), max_length)
