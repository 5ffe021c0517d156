"""`eval` of a dual encoder, whichever library runs its towers. Imports no torch."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, get_args

from diptych import console
from diptych.data.media.images import ImageLike
from diptych.data.reading import read_dataset
from diptych.data.sources.names import Source, split_cap
from diptych.data.text.templates import resolve_templates
from diptych.errors import InputError
from diptych.evaluation.matching import score_matching
from diptych.evaluation.retrieval import Protocol
from diptych.evaluation.scores import Embedder
from diptych.models.base_encoder import BaseEncoder
from diptych.models.readability import unreadable_language_warning
from diptych.shared.contrastive.config import DualEvalOptions
from diptych.training.eval_rows import PartChooser


def evaluate_dual_encoder(
    open_encoder: Callable[[Sequence[ImageLike]], BaseEncoder],
    data: Source,
    options: DualEvalOptions,
    rows: PartChooser,
    distribute: Callable[[Embedder], Embedder] = lambda encoder: encoder,
) -> dict[str, Any]:
    """The model is opened once the data has proved usable. `distribute` shares its work among processes."""
    if options.protocol not in get_args(Protocol):
        raise InputError(f"--protocol {options.protocol} belongs to a reranker.")
    templates = resolve_templates(options.templates) if options.templates else None
    source, cap = split_cap(data)
    whole = read_dataset(source, options, streams=options.part not in (None, "all"))
    options.require(f"{whole.name} has no captions", whole.has_captions, "protocol")
    options.require(f"{whole.name} has no labels", whole.classes, "templates", "class_names")
    dataset = rows.choose(whole, cap)
    encoder = open_encoder(dataset.images)
    templates = templates or encoder.templates
    if dataset.has_captions and (warning := unreadable_language_warning(dataset.captions, encoder.tokenizer)):
        console.warn(warning)
    protocol: Protocol = "own-image" if options.protocol == "own-image" else "any-match"
    classes = encoder.stored_classes(dataset.classes, templates) if dataset.classes else None
    scores = score_matching(distribute(encoder), dataset, templates, protocol, classes)
    return scores.values | {"skipped": [asdict(entry) for entry in whole.skipped]}
