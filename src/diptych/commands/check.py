"""`diptych check`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from diptych.commands.config import CheckOptions
from diptych.data.checking import read_stream
from diptych.data.dataset import Dataset, Sample
from diptych.data.questions.reading import Stores, inspect_fusion_dataset
from diptych.data.questions.region_stores import CountRule
from diptych.data.reading import inspect_source
from diptych.data.sources.names import Source, group_sources
from diptych.data.sources.walking import unused_kinds
from diptych.data.splits.parts import part_of, read_part
from diptych.data.statistics import MOST_COMPARED, NAMES_LISTED, DataStatistics
from diptych.data.text.tokenizer import Tokenizer
from diptych.data.workers import default_workers
from diptych.errors import InputError
from diptych.models.readability import unreadable_language_warning
from diptych.options import as_list

_CAPTIONS_AT_ONCE = 10_000


def check(data: Source | Sequence[Source], **options: Any) -> dict[str, Any]:
    """Read sources as training would, and return what `diptych check --json` prints."""
    requested = CheckOptions.parse(options)
    sources = group_sources(as_list(data))
    tokenizer = None if requested.model is None else _tokenizer_of(requested.model)
    requested.require("it belongs to --task", requested.task, "regions", "given_regions")
    datasets = [_inspect(source, requested, len(sources) > 1) for source in sources]
    held_out: list[Sample] = []
    warnings = [remark for dataset in datasets for remark in dataset.remarks]
    for dataset in datasets:
        try:
            if dataset.splits:
                held_out += [row for row in dataset.samples if row.split in ("val", "test")]
        except InputError as error:
            warnings.append(f"Training will refuse this split. {error}")
    if requested.val is not None:
        held_out += _validation_part(requested.val, requested).samples
    statistics = DataStatistics(held_out)
    skipped = [entry for dataset in datasets for entry in dataset.skipped]
    truncated = 0
    for dataset in datasets:
        for sample in dataset.samples:
            statistics.add(sample)
        if not dataset.stream:
            continue
        for row in read_stream(dataset.stream, default_workers(requested.workers)):
            if isinstance(row, Sample):
                statistics.add(row)
                if tokenizer:
                    truncated += tokenizer.encode([row.caption]).truncated
            else:
                skipped.append(row)
    result = {"read_as": " + ".join(dataset.description for dataset in datasets), **statistics.result()}
    result |= {"skipped": [asdict(entry) for entry in skipped], "warnings": warnings}
    result["unused"] = [kind for dataset in datasets for kind in unused_kinds(dataset.unused)]
    if statistics.is_partial:
        warnings.append(f"Only the first {MOST_COMPARED:,} files were searched for near copies.")
    if requested.group is not None:
        result["groups"] = statistics.groups
    if held_out:
        result |= {"shared_with_val": len(statistics.leaks), "leaks": list(statistics.leaks.values())[:NAMES_LISTED]}
    if tokenizer is not None:
        captions = list(dict.fromkeys(row.caption for dataset in datasets for row in dataset.samples if row.caption))
        for start in range(0, len(captions), _CAPTIONS_AT_ONCE):
            truncated += tokenizer.encode(captions[start : start + _CAPTIONS_AT_ONCE]).truncated
        warning = unreadable_language_warning(captions, tokenizer)
        result |= {"truncated_captions": truncated, "warnings": [*warnings, warning] if warning else warnings}
    return result


def _inspect(source: Source, options: CheckOptions, secondary: bool) -> Dataset:
    if options.task is None:
        return inspect_source(source, options, need_text=None, secondary=secondary, streams=True)
    return inspect_fusion_dataset(source, options, options.task, Stores.of(options, CountRule()), secondary=secondary)


def _validation_part(source: Source, options: CheckOptions) -> Dataset:
    if options.task is None:
        return read_part(source, options, "val", "test", need_text=False)
    return part_of(source, lambda name: _inspect(name, options, True), "val", "test")


def _tokenizer_of(model: str) -> Tokenizer:
    from diptych.commands.torch_models import MODELS  # Only this needs torch.

    return MODELS.dual_encoder(model).tokenizer
