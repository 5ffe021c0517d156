"""Setting a caption run up: how much it encodes, its untrained model, and its length."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.reading import read_dataset
from diptych.data.sources.names import split_cap
from diptych.data.media.video import USUAL_FRAMES
from diptych.engine.randomness import seeded
from diptych.engine.run_folder import RunFolder
from diptych.engine.stages import kept_start
from diptych.methods.caption.model import CaptionParts
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.caption.defaults import choose_defaults
from diptych.methods.caption.folder import read_captioner, save_captioner
from diptych.methods.caption.base_models import Draft, Start
from diptych.models.runtime import Runtime
from diptych.distributed import current_team
from diptych.methods.caption.costs import EncoderCosts
from diptych.methods.caption.evaluation import vectors_of
from diptych.methods.caption.data import CaptionSets
from diptych.training.costs import minutes_of

_PICTURES_FOR_THE_MEAN, _FEWEST_FOR_THE_MEAN = 1000, 50
_START_CARD = "# A caption model before its training\n"


def plain_pictures(options: CaptionOptions) -> Dataset:
    if options.pictures is None:
        return Dataset("", [])
    source, cap = split_cap(options.pictures)
    dataset = read_dataset(
        source, options, need_text=False, secondary=True, streams=True, most_rows=10 * (cap or _PICTURES_FOR_THE_MEAN)
    )
    if len(dataset.pictures) < _FEWEST_FOR_THE_MEAN:
        console.warn(
            f"The mean of {console.counted(len(dataset.pictures), 'picture')} is rough. Give --pictures a few hundred."
        )
    return dataset.capped(cap or _PICTURES_FOR_THE_MEAN)


def encoder_costs(options: CaptionOptions, start: Start, sets: CaptionSets, plain: Dataset) -> EncoderCosts:
    concepts = len(start.listed_concepts or ()) or options.concept_count or 0
    return EncoderCosts(
        start.encoder, sets, plain.pictures, concepts, options.frames or USUAL_FRAMES, (options.neighbours or 1) > 1
    )


def first_options(
    asked: CaptionOptions, start: Start, sets: CaptionSets, plain: Dataset, runtime: Runtime, started: float
) -> CaptionOptions:
    team, options = current_team(), choose_defaults(asked, start, sets.train, runtime)
    options = options.replace(precision=runtime.precision, chunk_size=min(team.gather(options.chunk_size or 1)))
    options = options.with_defaults(source_lang="en" if options.source_share else None)
    if (minutes := minutes_of(asked, runtime)) is None or options.max_encoded is not None:
        return options
    costs = encoder_costs(options, start, sets, plain)
    return options.replace(max_encoded=costs.most_within(60 * minutes - (time.monotonic() - started)))


def untrained(
    options: CaptionOptions, run: RunFolder, start: Start, sets: CaptionSets, plain: Dataset, drafts: list[Draft]
) -> tuple[Tensor, CaptionParts]:
    """The training inputs' vectors [n,T,E], and the model. A dry run makes do with random vectors."""
    encoder, cpu = start.encoder, torch.device("cpu")

    def embed(items: Sequence[Any], real: Callable[[], Tensor]) -> Tensor:
        if not options.dry_run:
            return real()
        with seeded(cpu, options.seed, "dry run"):
            return torch.nn.functional.normalize(torch.randn(len(items), 1, encoder.width), dim=2)

    def together(items: Sequence[Any]) -> Tensor:
        return embed(items, lambda: vectors_of(items, encoder, options.frames or USUAL_FRAMES))

    def alone(texts: list[str]) -> Tensor:
        return embed(texts, lambda: torch.from_numpy(encoder.texts.by_frame(texts, 1)))[:, 0]

    vectors = together(list(sets.train.inputs.values()))
    pictures = together(plain.pictures) if plain.pictures else None
    # A model that has learned from pairs has learned them around its own mean.
    has_mean = start.earlier is not None and start.earlier.decoder.config.space.gap == "mean"
    if sets.train.has_pictures and options.gap == "mean" and not has_mean:
        pictures = vectors
    mean = None if pictures is None else torch.nn.functional.normalize(pictures.mean(1), dim=1).mean(0)

    def build() -> CaptionParts:
        with seeded(cpu, options.seed, "weights"):
            return drafts[0].build(vectors, mean, alone)

    if options.dry_run:
        return vectors, build()

    def write(draft: Path) -> None:
        save_captioner(draft, build(), _START_CARD)

    return vectors, read_captioner(kept_start(run, write))
