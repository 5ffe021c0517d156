"""`eval` of a dual encoder, whichever library runs its towers. Imports no torch."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, get_args

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.media.images import ImageLike
from diptych.data.reading import read_dataset
from diptych.data.sources.names import Source, split_cap
from diptych.data.text.templates import resolve_templates
from diptych.distributed import current_world
from diptych.errors import InputError
from diptych.evaluation.matching import Fitted, score_matching
from diptych.evaluation.retrieval import Protocol
from diptych.evaluation.scores import Embedder
from diptych.models.base_encoder import BaseEncoder
from diptych.models.readability import unreadable_language_warning
from diptych.shared.contrastive.config import DualEvalOptions
from diptych.training.eval_rows import PartChooser
from diptych.training.report.page import write_scores_page
from diptych.training.report.rendering import check_page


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
    options.require(f"{whole.name} has no captions", whole.has_captions, "hubs")
    options.require(f"{whole.name} has no labels", whole.classes, "report")
    if options.report is not None:
        check_page(options.report)
    dataset = rows.choose(whole, cap)
    encoder = open_encoder(dataset.images)
    fitted = Fitted(encoder.head, encoder.hubs if options.hubs else None, encoder.label_scale)
    head = fitted.head_for(dataset)
    options.require("a trained classifier embeds no class names", head is None, "templates")
    rows.notes += _notes(fitted, dataset)
    templates = templates or encoder.templates
    if (
        dataset.has_captions
        and not head
        and (warning := unreadable_language_warning(dataset.captions, encoder.tokenizer))
    ):
        console.warn(warning)
    protocol: Protocol = "own-image" if options.protocol == "own-image" else "any-match"
    classes = encoder.stored_classes(dataset.classes, templates) if dataset.classes else None
    scores = score_matching(distribute(encoder), dataset, templates, protocol, classes, fitted)
    result = rows.described(scores, dataset) | {"skipped": [asdict(entry) for entry in whole.skipped]}
    if (report := options.report) is None:
        return result
    current_world().on_main_process(lambda: write_scores_page(report, dataset.name, scores, rows.notes))
    return result | {"report": str(report)}


def _notes(fitted: Fitted, dataset: Dataset) -> list[str]:
    if (head := fitted.head_for(dataset)) is not None:
        unknown = sorted({sample.label for sample in dataset.samples} - {"", *head.labels})
        lacking = f"The classifier lacks {console.counted(len(unknown), 'class')} of the data"
        return [f"{lacking}, such as '{name}'. Their images count as wrong." for name in unknown[:1]]
    notes = []
    if fitted.head is not None:
        notes.append("Most rows have none of the classifier's classes, so these are its encoder's zero-shot scores.")
    if fitted.hubs is not None and dataset.has_captions:
        notes.append("Text searches are corrected for hubs. --no-hubs gives the plain scores.")
    return notes
