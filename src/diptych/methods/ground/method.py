"""`diptych train ground`."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diptych.data.reading import read_dataset
from diptych.data.sources.names import Source
from diptych.engine.checkpoints import LoopState
from diptych.engine.callbacks import OnValidation
from diptych.engine.loop import Loop
from diptych.engine.randomness import seeded
from diptych.engine.recipes import build_options
from diptych.engine.run_folder import RunFolder
from diptych.engine.stages import kept_start
from diptych.methods.ground.config import GroundOptions
from diptych.methods.ground.folder import naming, read_grounded, save_grounded
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.scores import captioned
from diptych.methods.ground.shape import GroundConfig
from diptych.methods.ground.base_models import Start, choose_defaults, default_epochs
from diptych.methods.ground.task import GroundTask
from diptych.methods.ground.untrained import untrained
from diptych.models.dual_encoder import count_parameters
from diptych.distributed import current_team
from diptych.methods.ground import summary
from diptych.training import trainer as training
from diptych.methods.caption.evaluation import vectors_of
from diptych.methods.ground.evaluation import GroundProof
from diptych.training.length import resumed_options
from diptych.commands.loading import open_ground_network
from diptych.training.result import training_result, write_outcome
from diptych.training.splits import (
    RunSets,
    encoded_part,
    pictures_within,
    read_training_sources,
    refuse_missing,
    sets_of,
)
from diptych.training.costs import StepCosts, minutes_of
from diptych.training.summary import announce_plan, loop_notes, run_facts

METHOD = "ground"
_SHARE_FOR_ENCODING = 0.45  # of the time
_START_CARD = "# A grounded model before its training\n"


def train_ground(
    data: Source | Sequence[Source] = None,
    *,
    recipe: str | os.PathLike[str] | None = None,
    on_validation: OnValidation | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Teach a frozen language model to read and to show pictures. Returns what `diptych train ground --json` prints.

    `options` are the command's flags with underscores, such as `out`, `lm` and `painter`; `--from` is `from_`.
    """
    asked = build_options(GroundOptions, options if data is None else {"data": data, **options}, recipe)
    return training.run_training(train_ground, asked, _train, on_validation)


def _train(asked: GroundOptions, run: RunFolder, started: float) -> dict[str, Any]:
    record, runtime = training.open_run(asked, run, METHOD)
    if asked.from_ is None:
        asked = asked.with_defaults(encoder=training.default_model(record, "encoder"))
    earlier, sets = None if asked.from_ is None else open_ground_network(asked.from_, asked.encoder), _read_sets(asked)
    start = Start.load(asked, earlier, runtime, training.encoder_opener(asked, runtime))
    inputs = sets.fingerprints() | start.fingerprints()
    if (result := training.finished_result(asked, run, record, METHOD, inputs)) is not None:
        return result
    config, cut = start.shape(asked, sets.train)
    options = resumed_options(asked, record) if record else _first_options(asked, start, config, sets, started)
    sets = encoded_part(sets, options.max_encoded)
    plan = summary.data_plan(options, config, sets)
    notes = [f"{cut:.1%} of the captions are cut to {options.max_tokens} tokens (--max-tokens)."] * bool(cut)
    announce_plan(plan, notes)
    training.record_early(asked, options, run, record, METHOD, inputs)
    every = [picture for part in (sets.train, *sets.scored) for picture in part.pictures]
    if asked.dry_run:
        started -= start.encoder.pictures.seconds_for(every)  # which a real run spends here
        vectors = torch.nn.functional.normalize(torch.randn(len(sets.train.pictures), start.encoder.width), dim=1)
    else:
        vectors = vectors_of(every, start.encoder, 1)[: len(sets.train.pictures), 0].clone()

    model = Grounded(_untrained(options, run, start, config, sets, vectors), start.lm, start.encoder)
    if options.feature_cache and not asked.dry_run:
        start.encoder.release()
    task = GroundTask(model.network, model.script, start.target, sets.sources, vectors, options)
    proof = GroundProof(sets, model, start, options)
    validated, scored = sum(map(proof.work, sets.val)), sum(map(proof.work, sets.scored))
    costs = StepCosts(task, options, runtime, task.order, validated, scored + 0.4 * proof.work(sets.proof))
    with task.sharding.whole():
        before = None if asked.dry_run else proof.score_start()
    epochs = default_epochs(task.order.steps_per_epoch)
    task.options = options = costs.with_length(asked, options, epochs, record, started)
    announce_plan(summary.training_plan(task), [])
    if asked.dry_run:
        missing = sum(not start.encoder.pictures.has(picture) for picture in every) * asked.feature_cache
        targets = len(set(sets.train.captions)) * model.network.usual_target.numel() if start.target else 0
        stored = missing * start.encoder.width + targets * ((options.steps or 0) > task.order.steps_per_epoch)
        return costs.dry_run(
            options, time.monotonic() - started, start.names.values(), 2 * stored * asked.feature_cache
        )

    compiles = bool(config.mapper) and training.should_compile(task, options, runtime, costs.seconds, costs.probe)
    task.options = options = options.replace(compile=compiles)
    training.record_run(run, METHOD, asked, options, inputs, sets)
    validate = task.sharding.whole()(proof.validate) if sets.val else None
    state = Loop(task, options, runtime, run.path, validate, started).run(before)
    with task.sharding.whole():
        return _finish(task, start, replace(sets, notes=[*sets.notes, *notes]), proof, run, state, plan)


def _read_sets(options: GroundOptions) -> RunSets:
    refuse_missing(options)
    wholes = list(map(captioned, read_training_sources(options, need_text=True, streams=False)))
    return sets_of(options, wholes, lambda source: captioned(read_dataset(source, options, secondary=True)))


def _first_options(
    asked: GroundOptions, start: Start, config: GroundConfig, sets: RunSets, started: float
) -> GroundOptions:
    runtime, side = start.lm.runtime, start.encoder.pictures
    options = choose_defaults(asked, config, start.lm, len(sets.train.samples))
    options = options.replace(
        precision=runtime.precision, chunk_size=min(current_team().gather(options.chunk_size or 1))
    )
    if (minutes := minutes_of(asked, runtime)) is None or options.max_encoded is not None:
        return options
    fixed = side.seconds_for([picture for part in sets.scored for picture in part.pictures])
    left = _SHARE_FOR_ENCODING * (60 * minutes - (time.monotonic() - started)) - fixed
    return options.replace(max_encoded=pictures_within(sets, left, side.seconds_for(sets.train.pictures)))


def _untrained(
    options: GroundOptions, run: RunFolder, start: Start, config: GroundConfig, sets: RunSets, vectors: Tensor
) -> GroundNetwork:
    def build() -> GroundNetwork:
        with seeded(torch.device("cpu"), options.seed, "weights"):
            return untrained(start, config, options, sets.train, vectors)

    def write(draft: Path) -> None:
        save_grounded(draft, build(), _START_CARD)

    if options.dry_run:
        return build()
    network = read_grounded(kept_start(run, write))
    network.config = naming(network.config, start.names)  # The frozen models may have moved.
    return network


def _finish(
    task: GroundTask,
    start: Start,
    sets: RunSets,
    proof: GroundProof,
    run: RunFolder,
    state: LoopState,
    plan: dict[str, str],
) -> dict[str, Any]:
    began, network = time.monotonic() - state.seconds, task.network
    facts = run_facts(plan | summary.training_plan(task), sets, state)
    changes = proof.changes(is_as_validated=state.best_step == state.step)
    notes, decided = proof.fit_decision(changes)
    result = training_result(changes, sets, proof.baseline, [*notes, *loop_notes(task.options, sets, state)], state)
    result |= decided | {"parameters": count_parameters(network)}

    def write() -> dict[str, Any]:
        card = summary.ground_card(network.config, facts, str(result["verdict"]), task.options)
        save_grounded(run.model, network, card, lambda: start.encoder.encoder)
        return write_outcome(run, result, changes, facts, sets, began)

    return current_team().leader_does(write)
