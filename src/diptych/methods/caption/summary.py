"""What a caption run has to say about itself."""

from collections.abc import Sequence

from diptych import console
from diptych.data.text.corpus import Corpus
from diptych.data.text.language import is_unreadable
from diptych.evaluation.verdict import Change
from diptych.methods.caption.base_models import BaseModels
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.caption.data import CaptionSplits
from diptych.methods.caption.shape import CaptionerConfig
from diptych.methods.caption.task import CaptionTask
from diptych.models.dual_encoder import count_parameters
from diptych.models.encoder import Encoder
from diptych.training.card import ModelCard
from diptych.training.summary import describe_kept_start, describe_length, describe_machine, describe_optimiser

COPYING = (
    "copies the nearest training text, and holds those texts word for word; "
    "with a decoding option, such as --beams 10, its decoder writes"
)
_GAPS = {
    "none": "not corrected",
    "mean": "each modality's mean is subtracted",
    "projection": "images are projected onto {:,} sentences",
}


def data_plan(options: CaptionOptions, splits: CaptionSplits) -> dict[str, str]:
    """What is known before the encoder runs."""
    weights = options.weight or [len(source.examples) for source in splits.sources]
    sources = []
    for source, weight in zip(splits.sources, weights, strict=True):
        rows = console.counted(len(source.examples), "row")
        description = f"{rows} of {_size(source)} from {source.name}, in {', '.join(source.languages)}"
        if len(weights) > 1:
            description += f" ({weight / sum(weights):.0%} of each batch)"
        sources.append(description)
    return {
        "Start" if options.from_ else "Encoder": str(options.from_ or options.encoder),
        "Data": "; ".join(sources),
        "Validation": ", ".join(f"{corpus.name} ({_size(corpus)})" for corpus in splits.val) or "none",
        "Test": f"{splits.test.name} ({_size(splits.test)})",
    }


def training_plan(task: CaptionTask) -> dict[str, str]:
    options = task.options
    config = task.decoder.config
    shape = config.transformer
    parts = [f"the feature by {'cross-attention' if shape.cross_attention else 'prefix'}"]
    if config.nearest_concepts:
        place = "prefix and memory" if config.concepts_in == "both" else config.concepts_in
        way = "by retrieval" if config.space.mentions else "by the encoder"
        parts.append(f"{config.nearest_concepts} of {len(config.space.concepts):,} concepts {way}, in the {place}")
    if (options.neighbours or 1) > 1:
        parts.append(f"{options.neighbours} neighbours")
    if options.noise:
        parts.append(f"noise of length {options.noise:g}")
    decoder = f"{len(shape.layers)}×{shape.width}"
    if options.bert:
        decoder += f" from {options.bert}"
    return {
        "Decoder": f"{decoder}, {config.vocab_size:,} tokens, {count_parameters(task.decoder):,} parameters",
        "Method": "; ".join(parts),
        "Gap": _GAPS[config.space.gap].format(config.space.bank_size),
        "Length": describe_length(options, task.order),
        "Optimiser": describe_optimiser(options),
        "Machine": describe_machine(options, task.runtime),
    }


def reading_warnings(base: BaseModels, splits: CaptionSplits, concepts: Sequence[str]) -> list[str]:
    encoder = base.encoder.encoder
    read = [(source.name, list(source.inputs)) for source in splits.sources if not source.has_images]
    if not read and concepts:
        read = [("the concepts", [*concepts, *(example.sentence for example in splits.train.examples[:200])])]
    return [
        f"The encoder does not seem to read the language of {name}. Give a table that also has an English column, or "
        "as --encoder a dual encoder with a multilingual text tower, which `diptych train clip --text-tower` makes."
        for name, texts in read
        if isinstance(encoder, Encoder) and is_unreadable(texts, encoder.tokenizer)
    ]


def evaluation_notes(splits: CaptionSplits) -> list[str]:
    notes = []
    if splits.val and not splits.train.has_images:
        how = "on pairs, by CIDEr" if splits.val[0].has_images else "without pairs, by the loss on held-out sentences"
        notes.append(f"The checkpoint was chosen {how}.")
    if not splits.test.has_images:
        notes.append(
            "No image was scored: this shows that sentences are rebuilt, not how good the captions are. "
            "For that, run `diptych eval` on captioned images, or give them as --test."
        )
    return notes


def describe_fallback(part: Corpus, change: Change, copies: bool) -> str:
    if not copies:
        return describe_kept_start(part.name)
    before, after = (scores.values["cider"] for scores in (change.before, change.after))
    return f"the model copies training texts: on {part.name}, their CIDEr is {before:.1f} and the decoder's {after:.1f}"


def caption_card(config: CaptionerConfig) -> ModelCard:
    place = (
        "is in `encoder/`"
        if config.encoder is None
        else "is fetched from the hub, in the revision that `diptych.json` names"
    )
    kept = "embedding and tokens" if config.bag_size else "embedding"
    bank = f"\nIt holds the {kept} of each of {config.space.bank_size:,} training sentences, which can reveal them."
    usage = f"""Its frozen encoder {place}.{bank if config.space.bank_size else ""}
The licences of the encoder and of the data apply to it. The method is MultiCapCLIP (Yang et al., 2023).

```python
import diptych

captions = diptych.load("path/to/this/folder").caption(["image.jpg", "clip.mp4"])
```"""
    return ModelCard("A caption model", "image-to-text", usage)


def _size(part: Corpus) -> str:
    return console.counted(len(part.inputs), part.unit)
